"""Limits on what a module may ask for. Each is far above real modules and is listed in docs/language.md."""

from __future__ import annotations

from loomtune.compiler.errors import RefusalError

SOURCE_BYTES = 24 * 2**20
RANK = 24
BUFFER_BYTES = 2**40
# Passes recurse over statements and expressions, so these two together must fit Python's stack.
NESTING = 90
EXPRESSION_DEPTH = 150
# Counted as if printed, since names and macros can double an expression with every line.
FUNCTION_NODES = 1_000_000
# A module may have that many, and this many more for each byte of its text.
NODES_PER_BYTE = 4
BLOCK_AXES = 128
INDEX_TERMS = 512
INDEX_DEGREE = 16
CONSTANT_BITS = 1024
SEQUENCE_LENGTH = 4096
BLOCK_THREADS = 1024


def require(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise RefusalError(f"{what} is over the limit of {limit:,}", code="limit")
