"""Short ways to write kernel IR by hand."""

from loomtune.compiler.ir import Allocate, Buffer, Const, Evaluate, Expr, Store, Var
from loomtune.compiler.ir.build import address, call
from loomtune.compiler.ir.kernel import Kernel, Program
from loomtune.compiler.ir.stmt import seq


def do(op, *args):
    return Evaluate(call(op, *(arg if isinstance(arg, Expr) else Const(arg) for arg in args)))


def put(target, value):
    return Store(target, value if isinstance(value, Expr) else Const(value, target.dtype))


def add_atomically(element, value=1):
    return call("atomic_add", address(element), Const(value, element.dtype))


def shared(name, size, dtype="float32", offset=0):
    buffer = Buffer(name, [size], dtype, "shared")
    return buffer, Allocate(buffer, {"offset": offset})


def local(name, size, dtype="float32"):
    buffer = Buffer(name, [size], dtype, "local")
    return buffer, Allocate(buffer)


class Grid:
    def __init__(self, blocks, threads):
        self.block, self.thread = Var("block", blocks), Var("thread", threads)

    def kernel(self, *stmts, **options):
        return Kernel("main", self.block, self.thread, seq(stmts), **{"shared_bytes": 4096, **options})

    def program(self, params, *stmts, workspace=(), zeroed=(), symbols=(), **options):
        kernels = (self.kernel(*stmts, **options),)
        return Program("main", tuple(params), (*workspace, *zeroed), tuple(symbols), kernels, tuple(zeroed))
