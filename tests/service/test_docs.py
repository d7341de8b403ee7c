"""Runs the pages' `sh` and `python` blocks in order. A block with a second word, such as `sh card`, is left out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["docs/export.md", "docs/client.md", "docs/metaschedule.md"])
def test_the_page_s_examples_run(page, server, monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOOMTUNE_SERVER", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    blocks, names = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (ROOT / page).read_text()), {}
    assert blocks
    for language, text in blocks:
        if language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True)
        else:
            exec(text, names)
