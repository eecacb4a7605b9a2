"""How many of a folder's schemas maskloop, raw xgrammar and llguidance get right, and how soon each gives a mask."""

import argparse
import functools
import json
import multiprocessing
import os
import time
from collections import Counter

import numpy as np
from corpus import groups
from defaults import MODEL

import maskloop

PEER_SECONDS = 120


def ours(model, schema, texts):
    """Seconds to the first mask, and for each text, whether the masks admit it and whether the final check does too."""
    started = time.perf_counter()
    try:
        report = maskloop.check(maskloop.JsonSchema(schema, extra_keys=True, whitespace="flexible"), model)
    except maskloop.ConstraintError:
        return None
    seconds = time.perf_counter() - started
    return seconds, [(allowed := report.allows(text), allowed and report.accepts(text)) for text in texts]


@functools.cache
def peers(model):
    import llguidance.hf
    import transformers
    import xgrammar

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # xgrammar warns of each rule that it drops.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
    return tokenizer, compiler, llguidance.hf.from_tokenizer(tokenizer)


def raw_xgrammar(model, schema, texts):
    """With its default, eager compilation, on one thread as ours is."""
    import xgrammar

    tokenizer, compiler, _ = peers(model)
    started = time.perf_counter()
    try:
        matcher = xgrammar.GrammarMatcher(compiler.compile_json_schema(json.dumps(schema), strict_mode=False))
    except RuntimeError:
        return None
    matcher.fill_next_token_bitmask(xgrammar.allocate_token_bitmask(1, len(tokenizer)))
    seconds = time.perf_counter() - started
    return seconds, walks(tokenizer, texts, matcher.fork, "accept_token", "is_completed")


def raw_llguidance(model, schema, texts):
    from llguidance import LLMatcher

    tokenizer, _, table = peers(model)
    started = time.perf_counter()
    matcher = LLMatcher(table, json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0)
    matcher.compute_bitmask()
    seconds = time.perf_counter() - started
    if matcher.is_error():
        return None
    return seconds, walks(tokenizer, texts, matcher.deep_copy, "consume_token", "is_accepting")


def walks(tokenizer, texts, fresh, take, is_done):
    verdicts = []
    for text in texts:
        matcher = fresh()
        tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        verdicts.append((all(map(getattr(matcher, take), tokens)) and getattr(matcher, is_done)(),) * 2)
    return verdicts


class Apart:
    """Runs a peer in another process, where a crash or a hang counts as a refusal."""

    def __init__(self):
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def __call__(self, engine, *arguments):
        try:
            return self.pool.apply_async(engine, arguments).get(PEER_SECONDS)
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.__init__()
            return None


def tally(counts, outcome, labels):
    """A refusal is right only for a schema all of whose instances are invalid. Returns what went wrong."""
    verdicts = outcome[1] if outcome else [(False, False)] * len(labels)
    judged = bool(outcome or labels)
    unsound = any(accepted and not valid for (_, accepted), valid in zip(verdicts, labels, strict=True))
    passed, masked = (judged and [verdict[stage] for verdict in verdicts] == labels for stage in (1, 0))
    counts.update(passed=passed, masked=masked, unsound=unsound, refused=not outcome)
    return None if passed else "accepts an invalid instance" if unsound else "too tight" if outcome else "refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=MODEL, help="only its tokenizer is used")
    parser.add_argument("--alone", action="store_true", help="skip the peers, so that llguidance isn't needed")
    arguments = parser.parse_args()

    engines, apart = {"maskloop": ours}, Apart()
    if not arguments.alone:
        engines["xgrammar"] = functools.partial(apart, raw_xgrammar)
        engines["llguidance"] = functools.partial(apart, raw_llguidance)
    for engine in engines.values():
        engine(arguments.model, {"type": "null"}, [])  # Start-up isn't timed.
    counts, seconds, total = {name: Counter() for name in engines}, {name: [] for name in engines}, 0
    for title, schema, tests in groups(arguments.folder):
        total += 1
        for name, engine in engines.items():
            outcome = engine(arguments.model, schema, [text for text, _ in tests])
            seconds[name] += [outcome[0]] if outcome else []
            if (fault := tally(counts[name], outcome, [valid for _, valid in tests])) and engine is ours:
                print(f"{title}: {fault}", flush=True)
    apart.pool.terminate()
    if not total:
        parser.error(f"{arguments.folder} holds no schemas")

    print(f"\n{total} schemas\n{'':12}{'pass':>8}{'by masks':>10}{'unsound':>9}{'refused':>9}   first mask p50 / p99")
    times = {name: np.percentile(seconds[name], [50, 99]) * 1000 for name in engines}
    for name, count in counts.items():
        shares = f"{count['passed'] / total:8.1%}{count['masked'] / total:10.1%}"
        median, tail = times[name]
        print(f"{name:12}{shares}{count['unsound']:9}{count['refused']:9}   {median:.1f} / {tail:,.0f} ms")
    if "xgrammar" in times:
        print("Eager xgrammar takes {:.1f} / {:.1f} times as long.".format(*times["xgrammar"] / times["maskloop"]))


if __name__ == "__main__":
    main()
