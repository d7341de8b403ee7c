"""The `loomtune` command. Each command imports what it needs when it runs, so that `apply` starts quickly."""

from __future__ import annotations

import sys
from typing import NoReturn

import typer

from loomtune.compiler.errors import RefusalError
from loomtune.service.cli import kernels

app = typer.Typer(
    help="Tunes tensor programs into fast, verified GPU and CPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (kernels.commands,):
    app.add_typer(commands)


def _leave(message: object, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    try:
        app(prog_name="loomtune")
    except RefusalError as refusal:
        _leave(refusal, 2)
    except OSError as failure:
        _leave(failure, 1)
