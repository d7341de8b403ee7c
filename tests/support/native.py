"""Compiles and runs kernel IR on this CPU, without the tuner."""

import ctypes
import subprocess
import tempfile

from loomtune.compiler.codegen.c import emit_c
from loomtune.compiler.target import CPU

FLAGS = ["-std=gnu11", "-O1", "-fopenmp", "-fPIC", "-shared", "-fno-math-errno", "-fno-strict-aliasing", "-w"]


def run_native(program, arrays, sizes=(), *, compiler="cc", vector_bytes=32, flags=("-march=native",)):
    """`arrays` are the parameters, then the workspace. They are updated in place."""
    source = emit_c(program, CPU._replace(vector_bytes=vector_bytes))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernel.so"
        command = [compiler, *FLAGS, *flags, "-x", "c", "-", "-o", path, "-lm"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr[:3000]
        library = ctypes.CDLL(path)
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    library.loomtune_call(pointers, (ctypes.c_int64 * len(sizes))(*sizes))
    return source
