"""`apply` and `run`: the commands that need no database."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from loomtune.compiler.errors import RefusalError
from loomtune.service.cli.options import FunctionName, ModulePath, SchedulePath, note, read_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from loomtune.compiler.ir.stmt import Module

commands = typer.Typer()


def _load(module: Path, schedule: Path | None, function: str | None) -> Module:
    from loomtune.service.sources import scheduled_module

    loaded = scheduled_module(read_file(module), schedule and read_file(schedule), function)
    for notice in loaded.notices:
        note(f"note: {notice}")
    return loaded


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    import io
    import zipfile
    import zlib

    from numpy.lib.npyio import NpzFile

    try:
        return dict(NpzFile(io.BytesIO(read_file(path))))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RefusalError(f"{path} is not a file of plain arrays, as numpy.savez writes: {error}") from None


def _write_arrays(path: Path, arrays: dict[str, NDArray[Any]]) -> None:
    import zipfile

    from numpy.lib.format import write_array

    # numpy.savez would take a buffer named `file` or `allow_pickle` for one of its own arguments.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)


@commands.command()
def apply(
    module: ModulePath,
    schedule: SchedulePath = None,
    function: FunctionName = None,
    emit: Annotated[Literal["script", "cuda", "c", "wgsl"], typer.Option(help="What to print.")] = "script",
) -> None:
    """Apply a schedule and print the result."""
    from loomtune.service.sources import render

    print(render(_load(module, schedule, function), emit).rstrip("\n"))


@commands.command()
def run(
    module: ModulePath,
    inputs: Annotated[Path, typer.Option(help="An .npz file with an array for each buffer that is read.")],
    outputs: Annotated[Path, typer.Option(help="The .npz file to write.")],
    schedule: SchedulePath = None,
    target: Annotated[str | None, typer.Option(help="cuda, cpu, webgpu or emulator.")] = None,
    function: FunctionName = None,
) -> None:
    """Run a function once on arrays named after its buffers."""
    from loomtune.compiler.script import select_function
    from loomtune.tuner.run import run_function

    chosen = select_function(_load(module, schedule, function), function)
    _write_arrays(outputs, run_function(chosen, _read_arrays(inputs), target or "cpu"))
