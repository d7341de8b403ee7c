"""Runs the kernel IR thread by thread, and reports what a GPU would get away with only sometimes."""

# Importing a module of models registers them.
from loomtune.compiler.emulator import handwritten, mbarriers, models, nvshmem, tensor_copies, tensor_cores  # noqa: F401
from loomtune.compiler.emulator.report import EmulationError, Problem
from loomtune.compiler.emulator.run import emulate, emulate_pes

__all__ = ["EmulationError", "Problem", "emulate", "emulate_pes"]
