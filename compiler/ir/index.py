"""Canonical arithmetic on indices: sums of atoms, where an atom is a variable, a quotient, a remainder or a product."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from math import gcd, lcm

from loomtune.compiler.ir.dtypes import INDEX
from loomtune.compiler.ir.expr import ONE, ZERO, Affine, Call, Const, Expr, Var

Terms = dict[Expr, int]

# The passes ask the same questions of one kernel's indices again and again. The next kernel has variables of
# its own, so a larger cache would only keep dead IR alive.
_REMEMBERED = 512


def terms_of(index: Expr) -> tuple[Terms, int]:
    """Each atom's coefficient, largest first, and the constant."""
    if isinstance(index, Affine):
        return dict(zip(index.args, index.coefficients, strict=True)), index.offset
    if isinstance(index, Const):
        return {}, index.low
    return {index: 1}, 0


def constant(index: Expr) -> int | None:
    return index.low if isinstance(index, Const) else None


def from_terms(terms: Terms, offset: int = 0) -> Expr:
    kept = [term for term in terms.items() if term[1]]
    if not kept:
        return Const(offset)
    if len(kept) == 1:
        if kept[0][1] == 1 and not offset:
            return kept[0][0]
    else:
        if (joined := _join_digits(kept, offset)) is not None:
            return joined
        kept.sort(key=lambda term: (-abs(term[1]), term[0].serial))
    atoms, factors = zip(*kept, strict=True)
    return Affine(atoms, factors, offset)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """`offset + sum(index * factor)`."""
    terms: Terms = {}
    for index, factor in parts:
        if isinstance(index, Const):
            offset += index.low * factor
        elif isinstance(index, Affine):
            offset += index.offset * factor
            for atom, coefficient in zip(index.args, index.coefficients, strict=True):
                terms[atom] = terms.get(atom, 0) + coefficient * factor
        else:
            terms[index] = terms.get(index, 0) + factor
    return from_terms(terms, offset)


def division_of(atom: Expr, op: str) -> tuple[Expr, int] | None:
    """The dividend and the constant divisor, if the atom is that kind of division."""
    if isinstance(atom, Call) and atom.op == op and isinstance(atom.args[1], Const) and atom.dtype == INDEX:
        return atom.args[0], atom.args[1].low
    return None


@lru_cache(_REMEMBERED)
def as_quotient(index: Expr) -> tuple[Expr, int] | None:
    """The dividend and the divisor of `x // c`, also once whole multiples have left it as `a + x // c`."""
    for atom, factor in reversed(terms_of(index)[0].items()):
        if factor == 1 and (division := division_of(atom, "floordiv")):
            return division if atom is index else ((index - atom) * division[1] + division[0], division[1])
    return None


def _join_digits(kept: list[tuple[Expr, int]], offset: int) -> Expr | None:
    """(x // c) * c + x % c is x, and (x // c % d) * c + x % c is x % (c * d)."""
    for atom, factor in kept:
        if not isinstance(atom, Call):
            continue
        if not isinstance(atom.args[-1], Const) and (joined := _join_symbolic(atom, factor, kept, offset)) is not None:
            return joined
        if abs(factor) == 1:
            continue
        upper = division_of(atom, "floormod")
        quotient = as_quotient(upper[0] if upper else atom)
        if quotient is None or factor % quotient[1]:
            continue
        dividend, divisor = quotient
        scale = factor // divisor
        remainder = floormod(dividend, Const(divisor))
        lower, present = terms_of(remainder)[0], dict(kept)
        if lower and all(present.get(digit) == weight * scale for digit, weight in lower.items()):
            whole = floormod(dividend, Const(divisor * upper[1])) if upper else dividend
            if atom not in terms_of(whole)[0]:
                return linear([*kept, (atom, -factor), (remainder, -scale), (whole, scale)], offset)
    return None


def _join_symbolic(atom: Call, factor: int, kept: list[tuple[Expr, int]], offset: int) -> Expr | None:
    """(x // n) * n + x % n is x, also where both terms have further factors. Dividing by zero has no right answer."""
    present = dict(kept)
    for place, remainder in enumerate(parts := factors_of(atom)):
        if isinstance(remainder, Call) and remainder.op == "floormod" and not isinstance(remainder.args[1], Const):
            dividend, divisor = remainder.args
            scale = reduce(multiply, parts[:place] + parts[place + 1 :], ONE * factor)
            upper = multiply(multiply(floordiv(dividend, divisor), divisor), scale)
            if all(present.get(term) == weight for term, weight in terms_of(upper)[0].items()):
                return linear([*kept, (atom, -factor), (upper, -1), (multiply(dividend, scale), 1)], offset)
    return None


@lru_cache(_REMEMBERED)
def multiply(left: Expr, right: Expr) -> Expr:
    if isinstance(right, Const):
        return linear([(left, right.low)])
    if isinstance(left, Const):
        return linear([(right, left.low)])
    (left_terms, left_offset), (right_terms, right_offset) = terms_of(left), terms_of(right)
    parts = [(left, right_offset), (right, left_offset)]
    parts += [(_product(a, b), x * y) for a, x in left_terms.items() for b, y in right_terms.items()]
    return linear(parts, -left_offset * right_offset)


def factors_of(atom: Expr) -> list[Expr]:
    if isinstance(atom, Call) and atom.op == "mul":
        return [*factors_of(atom.args[0]), atom.args[1]]
    return [atom]


def _product(left: Expr, right: Expr) -> Expr:
    # What depends only on symbolic sizes outlives a kernel, so its own age would differ from one build to the next.
    result, *rest = sorted(
        [*factors_of(left), *factors_of(right)],
        key=lambda factor: (max((var.serial for var in factor.variables), default=0), factor.serial),
    )
    for factor in rest:
        corners = [x * y for x in (result.low, result.high) for y in (factor.low, factor.high)]
        result = Call("mul", (result, factor), INDEX, (min(corners), max(corners)))
    return result


@lru_cache(_REMEMBERED)
def split_multiples(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(q, r) with index = q * divisor + r, where r has the terms that the divisor does not divide."""
    terms, offset = terms_of(index)
    whole = {atom: factor // divisor for atom, factor in terms.items() if factor % divisor == 0}
    rest = {atom: factor for atom, factor in terms.items() if factor % divisor}
    return from_terms(whole, offset // divisor), from_terms(rest, offset % divisor)


def coarsen(index: Expr, divisor: int) -> Iterator[tuple[int, Expr, Expr]]:
    """Each (g, q, r) with index = q * g + r, 0 <= r < g and g a factor of the divisor, largest g first."""
    steps = {divisor}
    for factor in terms_of(index)[0].values():
        steps.add(divisor := gcd(divisor, factor))
    for step in sorted(steps - {1}, reverse=True):
        coarse, fine = split_multiples(index, step)
        if (carry := fine.low // step) == fine.high // step:
            yield step, coarse + carry, fine - carry * step


@lru_cache(_REMEMBERED)
def floordiv(index: Expr, by: Expr) -> Expr:
    if not isinstance(by, Const):
        return _divide_symbolic(index, by)[0]
    divisor = by.low
    if divisor <= 0:
        return floordiv(-index, -by) if divisor else ZERO
    whole, rest = split_multiples(index, divisor)
    for step, coarse, _ in coarsen(rest, divisor):
        return whole + floordiv(coarse, Const(divisor // step))
    if isinstance(rest, Const):
        return whole
    if inner := division_of(rest, "floordiv"):
        return whole + floordiv(inner[0], Const(inner[1] * divisor))
    if (inner := division_of(rest, "floormod")) and inner[1] % divisor == 0:
        return whole + floormod(floordiv(inner[0], by), Const(inner[1] // divisor))
    return whole + Call("floordiv", (rest, by), INDEX, (rest.low // divisor, rest.high // divisor))


@lru_cache(_REMEMBERED)
def floormod(index: Expr, by: Expr) -> Expr:
    if not isinstance(by, Const):
        return _divide_symbolic(index, by)[1]
    divisor = by.low
    if divisor <= 0:
        return -floormod(-index, -by) if divisor else ZERO
    rest = split_multiples(index, divisor)[1]
    for step, coarse, fine in coarsen(rest, divisor):
        return floormod(coarse, Const(divisor // step)) * step + fine
    if isinstance(rest, Const):
        return rest
    for atom, factor in terms_of(rest)[0].items():
        if (inner := division_of(atom, "floormod")) and inner[1] * factor % divisor == 0:
            return floormod(linear([(rest, 1), (atom, -factor), (inner[0], factor)]), by)
    return Call("floormod", (rest, by), INDEX, (0, divisor - 1))


def _divide_symbolic(index: Expr, by: Expr) -> tuple[Expr, Expr]:
    if index is ZERO or count_of(index) is by:
        return ZERO, index
    for digit, factor in terms_of(index)[0].items():
        if factor == 1 and count_of(digit) is by and (rows := exact_quotient(index - digit, by)) is not None:
            return rows, digit
    largest, widest = max(abs(index.low), abs(index.high)), max(abs(by.low), abs(by.high), 1)
    natural = index.low >= 0 and by.low >= 0
    if natural and (whole := count_of(index)) and (quotient := exact_quotient(whole, by)):
        largest = min(largest, max(quotient.high - 1, 0))
    return (
        Call("floordiv", (index, by), INDEX, (0 if natural else -largest, largest)),
        Call("floormod", (index, by), INDEX, (0 if by.low >= 0 else 1 - widest, widest - 1)),
    )


def exact_quotient(extent: Expr, divisor: Expr) -> Expr | None:
    (terms, offset), (by, by_offset) = terms_of(extent), terms_of(divisor)
    if extent is divisor:
        return ONE
    if not by:
        return None if any(n % by_offset for n in (offset, *terms.values())) else extent // by_offset
    # The divisor's leading term proposes a quotient, and multiplying back confirms it.
    atom, scale = max(by.items(), key=lambda term: len(factors_of(term[0])))
    quotient: Expr = ZERO
    for term, factor in terms.items():
        rest = factors_of(term)
        for each in factors_of(atom):
            if each not in rest:
                break
            rest.remove(each)
        else:
            part: Expr = Const(factor // scale)
            for each in rest:
                part = part * each
            quotient = quotient + part
    return quotient if quotient * divisor is extent else None


def count_of(digit: Expr) -> Expr | None:
    """What a loop's variable stays below, or a digit of one that was fused, or such a digit with finer ones."""
    if isinstance(digit, Var):
        return digit.extent
    if isinstance(digit, Affine):
        first, step = digit.args[0], digit.coefficients[0]
        count, rest = count_of(first), digit - first * step
        return count * step if count and 0 <= rest.low <= rest.high < step else None
    if not isinstance(digit, Call) or digit.op not in ("floordiv", "floormod") or digit.args[1].low < 0:
        return None
    whole = count_of(digit.args[0])
    quotient = whole and exact_quotient(whole, digit.args[1])
    return quotient and (quotient if digit.op == "floordiv" else digit.args[1])


def ceildiv(index: Expr, by: Expr | int) -> Expr:
    return (index + by - 1) // by


@lru_cache(_REMEMBERED)
def alignment(index: Expr) -> int:
    """The largest number known to divide the index; 0 if the index is zero."""
    terms, offset = terms_of(index)
    plain = gcd(offset, *terms.values())
    # x - x % c is a multiple of c, which shows once the remainder is written as x - c * (x // c).
    for atom, factor in terms.items():
        if factor < 0 and (division := division_of(atom, "floormod")):
            rest = linear([(index, 1), (atom, -factor), (division[0], factor)])
            plain = lcm(plain, gcd(alignment(rest), factor * division[1]))
    return plain
