"""What quotes cost: indexing a source, and a mask inside a quote as a share of the model's step.

The source is Python's own documentation, repeated to size. The answer is a list of phrases from all over it, in the
tokenizer's own spelling. A mask's time is its thread's CPU time, with that of accepting the token before it.
"""

import argparse
import json
import random
import re
import statistics
import time
import tracemalloc
from pydoc_data.topics import topics

import maskloop
from maskloop.engine.model.loading import load_tokenizer
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.spec.constraint import resolve

PROSE = "\n".join(topics.values())


def step_seconds(model):
    with maskloop.load(model, drafts=False) as llm:
        result = llm.generate("Tell a long story about a fox.", max_tokens=64)
    return result._decode_seconds / (result.usage.completion_tokens - 1)


def first_quote(grammar, source, opening):
    matcher = grammar.matcher(source=source)
    assert all(map(matcher.accept, opening))
    matcher.position()


def mask_seconds(grammar, source, tokenizer):
    phrases = random.Random(0).sample(re.findall(r"(?<= )[A-Za-z]+(?: [A-Za-z]+){3}(?= )", source), 40)
    matcher, times = grammar.matcher(source=source), []
    for token in tokenizer.encode_exact(json.dumps(phrases)):
        started = time.thread_time()
        assert matcher.position().allows(token)
        assert matcher.accept(token)
        times.append(time.thread_time() - started)
    return sorted(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()

    step, tokenizer = step_seconds(arguments.model), load_tokenizer(arguments.model)
    grammar = Compiler(tokenizer.vocabulary).compile(resolve(list[maskloop.Quote]).spec)
    opening = tokenizer.encode_exact('["')
    first_quote(grammar, "The vocabulary's own tables are made once.", opening)
    print(f"A step takes {step * 1e3:.1f} ms. The targets are 1 s for a megabyte, and a tenth of a step.\n")
    print(
        "| Characters | To the first mask, s | Peak MiB | Mean mask, of a step | 99th percentile |\n" + "|---" * 5 + "|"
    )
    for size in (10_000, 100_000, 1_000_000, 4_000_000):
        source, started = (PROSE * (size // len(PROSE) + 1))[:size], time.perf_counter()
        first_quote(grammar, source, opening)
        seconds, times = time.perf_counter() - started, mask_seconds(grammar, source, tokenizer)
        tracemalloc.start()
        first_quote(grammar, source[1:], opening)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        shares = f"{statistics.mean(times) / step:.1%} | {times[len(times) * 99 // 100] / step:.1%}"
        print(f"| {size:,} | {seconds:.3f} | {peak:.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
