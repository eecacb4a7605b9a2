"""Eager or dynamic compilation: what our grammars cost before the first token, and in later masks."""

import argparse
import itertools
import time

import numpy as np
import xgrammar
from corpus import groups
from defaults import MODEL

from maskloop import ConstraintError, JsonSchema, limits
from maskloop.engine.model.loading import load_tokenizer
from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.spec.constraint import resolve

SHARED = {"cache_limit_bytes": 3 * limits.RULE_CACHE_BYTES}
MODES = {
    "eager, rules shared": SHARED,
    "dynamic": {"enable_dynamic_compilation": True, "cache_enabled": False},
    "dynamic, rules shared": {"enable_dynamic_compilation": True, **SHARED},
}


def measure(compiler, grammar, tokens, bitmask):
    """Seconds from the grammar's text to the first mask, and for each later mask of one answer."""
    started = time.perf_counter()
    matcher = xgrammar.GrammarMatcher(compiler.compile_grammar(xgrammar.Grammar.from_ebnf(grammar)))
    matcher.fill_next_token_bitmask(bitmask)
    first, later = time.perf_counter() - started, []
    for _ in itertools.takewhile(matcher.accept_token, tokens):
        started = time.perf_counter()
        matcher.fill_next_token_bitmask(bitmask)
        later.append(time.perf_counter() - started)
    return first, later


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=MODEL, help="only its tokenizer is used")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    parser.add_argument("--lax", action="store_true", help="allow other keys and any layout")
    arguments = parser.parse_args()

    tokenizer = load_tokenizer(arguments.model)
    vocabulary = tokenizer.vocabulary
    info = xgrammar.TokenizerInfo(list(vocabulary.tokens), stop_token_ids=sorted(vocabulary.stop_ids))
    compilers = {name: xgrammar.GrammarCompiler(info, max_threads=1, **mode) for name, mode in MODES.items()}
    bitmask = xgrammar.allocate_token_bitmask(1, len(vocabulary.tokens))
    options = {"extra_keys": True, "whitespace": "flexible"} if arguments.lax else {}
    firsts, laters = ({name: [] for name in MODES} for _ in range(2))
    for _, schema, tests in itertools.islice(groups(arguments.folder), 0, None, arguments.every):
        try:
            grammar = lower(resolve(JsonSchema(schema, **options)).spec).grammar
        except ConstraintError:
            continue
        tokens = tokenizer.encode_exact(next((text for text, valid in tests if valid), "")) or []
        for name, compiler in compilers.items():
            first, later = measure(compiler, grammar, tokens, bitmask)
            firsts[name].append(first)
            laters[name] += later

    print(f"{'ms':24}{'first mask p50 / p99':>24}{'later masks p50 / p99 / worst':>34}")
    for name in MODES:
        first = "{:,.1f} / {:,.0f}".format(*np.percentile(firsts[name], [50, 99]) * 1000)
        later = "{:.3f} / {:.1f} / {:,.0f}".format(*np.percentile(laters[name], [50, 99, 100]) * 1000)
        print(f"{name:24}{first:>24}{later:>34}")
    print(f"{len(firsts[name])} schemas, {len(laters[name]):,} later masks")


if __name__ == "__main__":
    main()
