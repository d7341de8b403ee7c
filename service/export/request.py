"""What an export asks for."""

from __future__ import annotations

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from loomtune.service.models import BestRequest, TargetKind

Format = Literal["python", "cuda", "c", "header", "kernel", "trace", "trace-json"]
TARGET_OF: dict[Format, TargetKind] = {"cuda": "cuda", "c": "cpu"}
SUFFIXES: dict[Format, str] = {
    "python": "_tuned.py",
    "cuda": ".cu",
    "c": ".c",
    "header": ".h",
    "kernel": ".kernel.txt",
    "trace": ".trace.py",
    "trace-json": ".trace.json",
}
# The first line of every header, by which one that an export may replace is told from the user's own.
HEADER_MARK = "// Exported by Loomtune."


class ExportRequest(BestRequest):
    format: Format = Field(description="`header` goes with `cuda` or `c`. `kernel` is the source with no launcher.")
    name: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z][A-Za-z0-9_]{0,127}$",
        description="What the names in C begin with. The default is the function's name.",
    )

    @model_validator(mode="after")
    def _imply_target(self) -> Self:
        self.target = self.target or TARGET_OF.get(self.format)
        return self


def c_name(text: str) -> str:
    """The nearest thing to the text that C and any file system accept as a name."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:100]
    return name if name[:1].isalpha() else f"kernel_{name}".rstrip("_")
