"""The ways to write the numbers of a shape.

A reader turns digits with a point or an exponent into the nearest float. So those forms are held to the shortest
spellings of the outermost floats in range: rounding never takes a text between them outside.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from typing import TypeVar

from maskloop import limits
from maskloop.grammar.compile.regular import automaton, charsets, parsing, tree
from maskloop.grammar.compile.regular.tree import EMPTY, Either, Repeat, Tree, concat, either, one_of, optional
from maskloop.grammar.compile.schema.facts import Among, Bound, Integer, Multiple
from maskloop.grammar.compile.schema.shapes import Number

_DIGIT = one_of("0123456789")
_POINT, _MINUS, _ZERO, _E = one_of("."), one_of("-"), one_of("0"), one_of("eE")
_STEPPED_DIGITS = 20
"""The most digits in a number under "multipleOf", where each digit adds many states. Twenty hold 64 bits."""
_EXACT = tree.Ahead(concat(Repeat(tree.Chars(charsets.ALL), 0, sys.float_info.dig + 1), tree.END), holds=True)
"""Allows only a text so short that it means the same as the float that it becomes."""

_MANTISSA = 20

_ANY_NUMBER, _ = parsing.parse(
    rf"-?((0|[1-9]\d{{0,{limits.DIGIT_RUN - 1}}})(\.\d{{1,{limits.DIGIT_RUN}}})?([eE](-\d{{1,3}}|\+?0?\d\d?))?"
    rf"|\d(\.\d{{1,{_MANTISSA}}})?[eE]\+?([12]\d\d|30[0-7])|1(\.([0-6]\d{{0,{_MANTISSA}}}|7976931348623157))?[eE]\+?308)"
)
"""Any number short of overflow. Most grammars have it, and this regex gives fewer rules than the general way."""

N = TypeVar("N", int, str, Fraction)
_Range = tuple[Bound | None, Bound | None]


def language(shape: Number, *, any_layout: bool) -> tuple[Tree | automaton.Automaton, bool]:
    """Returns the texts of a shape's numbers, and whether those enforce its `Multiple` facts."""
    multiples = shape.all(Multiple)
    is_trivial = not multiples or bool(shape.all(Integer) and shape.step == 1 and all(f.holds for f in multiples))
    if not is_trivial:
        with suppress(automaton.TooLargeError):
            if (stepped := _stepped(shape)).states:
                return stepped, True
    forms = [form for ends in _ranges(shape) for form in _integers(ends, limits.DIGIT_RUN)]
    if not shape.all(Integer):
        if _ranges(shape) == [(None, None)]:
            return _ANY_NUMBER, is_trivial
        for ends in _ranges(shape):
            fixed = list(_fixed(ends, limits.DIGIT_RUN))
            # Where 0 to 1 is asked for, "8" must not be open to a model just because of "8e-5".
            forms += [*fixed, *_scientific(ends, bounded_too=any_layout or not fixed)]
    return Either(tuple(forms)), is_trivial


def _ranges(shape: Number) -> list[_Range]:
    low, high = shape.bound(lower=True), shape.bound(lower=False)
    holes = sorted({value for fact in shape.all(Among) for value in fact.values})
    holes = [hole for hole in holes if (not low or hole >= low.value) and (not high or hole <= high.value)]
    return [
        (low if start is None else Bound(start, True, True), high if stop is None else Bound(stop, False, True))
        for start, stop in pairwise([None, *holes, None])
    ]


def _stepped(shape: Number) -> automaton.Automaton:
    """The automaton for a shape that has `Multiple` facts. Raises `TooLargeError`."""
    steps = [(fact.step, False) for fact in shape.all(Multiple) if not fact.holds]
    steps += [(shape.step, True)] if shape.step else []
    ends = [abs(bound.value) for bound in shape.all(Bound) if abs(bound.value) < 10**limits.DIGIT_RUN]
    digits = max([_STEPPED_DIGITS, *(len(str(int(end))) for end in ends)])
    forms = [form for ends in _ranges(shape) for form in _integers(ends, digits)]
    if not shape.all(Integer):
        # Rounding to a float keeps a multiple of 1, 0.1, 0.01 and so on, but may spoil any other multiple.
        is_safe = all(holds and str(1 / step).rstrip("0") == "1" for step, holds in steps)
        fixed = either(*(form for ends in _ranges(shape) for form in _fixed(ends, digits)))
        forms.append(fixed if is_safe else concat(_EXACT, fixed))
    stepped = automaton.from_tree(Either(tuple(forms)))
    for step, holds in steps:
        stepped = stepped & _multiples(step) if holds else stepped - _multiples(step)
    return stepped


def _multiples(step: Fraction) -> automaton.Automaton:
    """The multiples of `step`. A state is a remainder, and the count of decimals read, or None before the point."""
    places = next(n for n in range(sys.maxsize) if 10**n % step.denominator == 0)
    modulus = int(step * 10**places)
    reach = max(places, len(str(modulus)))
    alike: dict[tuple[int, ...], int] = {}

    def reduced(remainder: int) -> int:
        """Remainders are alike if, for each count of digits to come, the same digits make a multiple."""
        wanted = (-remainder * 10**count % modulus for count in range(reach + 1))
        return alike.setdefault(tuple(min(number, 10**count) for count, number in enumerate(wanted)), remainder)

    def move(state: tuple[int, int | None]) -> tuple[bool, dict[tuple[int, int | None], int]]:
        remainder, read = state
        edges = {state: charsets.of("-"), (remainder, 0): charsets.of(".")} if read is None else {}
        for digit in range(10) if read != places else [0]:
            following = reduced((remainder * 10 + digit) % modulus), None if read is None else read + 1
            target = state if read == places else following
            edges[target] = edges.get(target, 0) | charsets.of(str(digit))
        return remainder * 10 ** (places - (read or 0)) % modulus == 0, edges

    start: tuple[int, int | None] = reduced(0), None
    return automaton.explore(start, move)


def _integers(ends: _Range, digits: int) -> Iterator[Tree]:
    low, high = ends
    first = None if low is None else math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)
    last = None if high is None else math.ceil(high.value) - 1 if high.exclusive else math.floor(high.value)
    for sign, least, most in ((EMPTY, max(first or 0, 0), last), (_MINUS, max(-(last or 0), 1), first and -first)):
        beyond = 10 ** max(digits, len(str(least)) + 1)
        beyond = beyond if most is None else min(most + 1, beyond)
        unit = 10 ** max(len(str(least)) - limits.DIGIT_RUN, 0)  # Past that many digits, bounds are rounded inward.
        yield from (concat(sign, form) for form in _naturals(-(-least // unit) * unit, beyond // unit * unit - 1))


def _naturals(low: int, high: int) -> Iterator[Tree]:
    if low > high:
        return
    first, last = str(low), str(high)
    if len(first) == len(last):
        yield _between(first, last)
        return
    shortest, longest = len(first), len(last)
    if low != 10 ** (shortest - 1):
        yield _between(first, "9" * shortest) if low else _ZERO
        shortest += bool(low)
    if high != 10**longest - 1:
        yield _between("1".ljust(longest, "0"), last)
        longest -= 1
    if shortest <= longest:
        yield concat(_digits(1, 9), Repeat(_DIGIT, shortest - 1, longest - 1))


def _between(low: str, high: str) -> Tree:
    """The runs of digits from `low` to `high`, which have one length."""
    if not low.strip("0") and not high.strip("9"):
        return Repeat(_DIGIT, len(low), len(low))
    return either(*(concat(first, _between(bottom, top)) for first, bottom, top in _by_first_digit(low, high)))


def _by_first_digit(low: str, high: str) -> list[tuple[Tree, str, str]]:
    blocks = _split(int(low[0]), int(high[0]), low[1:], high[1:], "0" * len(low[1:]), "9" * len(low[1:]))
    return [(_digits(first, last), bottom, top) for first, last, bottom, top in blocks]


def _magnitudes(ends: _Range) -> Iterator[tuple[Tree, Fraction, Fraction]]:
    """For each sign, the least and the greatest that the floats in range reach."""
    low, high = _float(ends[0], lower=True), _float(ends[1], lower=False)
    if low <= high and high >= 0:
        yield EMPTY, Fraction(repr(max(low, 0.0))), Fraction(repr(high))
    if low <= high and low < 0:
        yield _MINUS, Fraction(repr(max(-high, 0.0))), Fraction(repr(-low))


def _float(bound: Bound | None, *, lower: bool) -> float:
    largest, inward = sys.float_info.max, math.inf if lower else -math.inf
    if bound is None:
        return -largest if lower else largest
    nearest = float(max(-largest, min(bound.value, largest)))
    is_outside = bound.exclusive if nearest == bound.value else (nearest < bound.value) == lower
    return math.nextafter(nearest, inward) if is_outside else nearest


def _fixed(ends: _Range, digits: int) -> Iterator[Tree]:
    for sign, least, most in _magnitudes(ends):
        most = min(most, 10**digits - Fraction(1, 10**digits))
        yield from (concat(sign, form) for form in _decimals(least, most, digits, point_needed=True))


def _decimals(least: Fraction, most: Fraction, places: int, *, point_needed: bool) -> Iterator[Tree]:
    scale = 10**places
    (first, low), (last, high) = divmod(math.ceil(least * scale), scale), divmod(math.floor(most * scale), scale)
    if (first, low) > (last, high):
        return
    for start, stop, bottom, top in _split(first, last, low, high, 0, scale - 1):
        fraction = concat(_POINT, _fraction(f"{bottom:0{places}}", f"{top:0{places}}", needed=True))
        tail = fraction if point_needed or bottom else optional(fraction)
        yield from (concat(whole, tail) for whole in _naturals(start, stop))


def _split(first: int, last: int, low: N, high: N, least: N, most: N) -> Iterator[tuple[int, int, N, N]]:
    """Splits the pairs from (first, low) to (last, high) into rectangles. A pair's second is from `least` to `most`."""
    if first == last:
        yield first, last, low, high
        return
    if low > least:
        yield first, first, low, most
    if high < most:
        yield last, last, least, high
    if (start := first + (low > least)) <= (stop := last - (high < most)):
        yield start, stop, least, most


def _fraction(low: str, high: str, *, needed: bool = False) -> Tree:
    """The digits after a point, from `low` to `high`, which have one length. Zeros at the end may be left off."""
    may_end = not low.strip("0")
    if may_end and not (high.strip("9") and high.strip("0")):
        return Repeat(_DIGIT if high.strip("0") else _ZERO, int(needed), len(low))
    forms = [concat(first, _fraction(bottom, top)) for first, bottom, top in _by_first_digit(low, high)]
    return either(*forms, *[EMPTY] * (may_end and not needed))


def _scientific(ends: _Range, *, bounded_too: bool) -> Iterator[Tree]:
    """The numbers in range with an exponent, and with one digit before the point, as programs write them."""
    for sign, least, most in _magnitudes(ends):
        least = max(least, Fraction(1, 10**323))
        if least > most or not (bounded_too or most > 10**limits.DIGIT_RUN):
            continue
        first, last = _exponent(least), _exponent(most)
        low, high = least / Fraction(10) ** first, most / Fraction(10) ** last
        for start, stop, bottom, top in _split(first, last, low, high, Fraction(1), 10 - Fraction(1, 10**_MANTISSA)):
            mantissa = either(*_decimals(bottom, top, _MANTISSA, point_needed=False))
            positive = concat(optional(one_of("+")), optional(_ZERO), either(*_naturals(max(start, 0), stop)))
            negative = concat(_MINUS, optional(_ZERO), either(*_naturals(max(-stop, 1), -start)))
            yield concat(sign, mantissa, _E, either(positive, negative))


def _exponent(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (value < Fraction(10) ** guess)


def _digits(low: int, high: int) -> Tree:
    return one_of("0123456789"[low : high + 1])
