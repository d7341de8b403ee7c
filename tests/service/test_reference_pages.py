"""The reference pages name every route, field, command and setting."""

from pathlib import Path

import pytest
import typer

from loomtune.service import cli
from loomtune.service.api.app import ROUTERS
from loomtune.service.models import Best, Job, JobRequest, Task, Trial
from loomtune.service.settings import Settings


def commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from commands(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]


WORDS = {
    "api": [
        *(route.path for router in ROUTERS for route in router.routes if route.include_in_schema),
        *(f"`{field}`" for model in (JobRequest, Job, Task, Best, Trial) for field in model.model_fields),
    ],
    "cli": [f"`{name}" for name in commands(typer.main.get_command(cli.app))],
    "deployment": [f"LOOMTUNE_{name.upper()}" for name in Settings.model_fields],
}


@pytest.mark.parametrize("name", WORDS)
def test_a_page_leaves_nothing_out(name):
    page = (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text()
    assert [word for word in WORDS[name] if word not in page] == []
