"""`rollback(1)` over long histories, beside a version that copies the list. Both use real xgrammar."""

import statistics
import time

from maskloop import Regex
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.match.matcher import LocalMatcher
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.spec.constraint import resolve


def copying_rollback(matcher, count):
    matcher._inner.rollback(count)
    matcher.tokens = matcher.tokens[:-count]


def median_seconds(matcher, rollback):
    times = []
    for _ in range(201):
        matcher.accept(0)
        started = time.perf_counter()
        rollback(matcher, 1)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    grammar = Compiler(Vocabulary([b"a", b"b", b""], frozenset({2}))).compile(resolve(Regex("a*b")).spec)
    matcher = grammar.matcher()
    for history in (10_000, 100_000, 1_000_000):
        while len(matcher.tokens) < history:
            assert matcher.accept(0)
        in_place, copying = (median_seconds(matcher, way) for way in (LocalMatcher.rollback, copying_rollback))
        print(
            f"{history:>9,} tokens: in place {in_place * 1e6:.1f} us, copying {copying * 1e6:,.1f} us, "
            f"{copying / in_place:,.0f} times faster"
        )
    print("target: 100 times at a million")


if __name__ == "__main__":
    main()
