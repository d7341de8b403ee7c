"""Launches built programs with the standard library alone. Exported files embed these modules' text."""

import re
from importlib.resources import files


def standalone_source(kind: str) -> str:
    """The text of `plan` and of the launcher for "cuda" or "cpu", as one module that needs no Loomtune."""
    texts = [(files(__name__) / f"{name}.py").read_text("utf-8") for name in ("plan", kind)]
    bodies = (re.sub(r'(?s)\A""".*?"""\n+', "", text) for text in texts)
    return "\n\n".join(re.sub(r"(?m)^from loomtune\..*\n", "", body) for body in bodies)
