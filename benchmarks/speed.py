"""maskloop against stock mlx-lm with an xgrammar logits processor, one request at a time.

The two take turns on each request, so a machine whose speed drifts treats them alike. Both get the same
prompt tokens and the same JSON layout, and both pay for their compile.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import jsonschema
import mlx.core as mx
import mlx_lm
import numpy as np
import xgrammar
from xgrammar.kernels.apply_token_bitmask_mlx import apply_token_bitmask_mlx

import maskloop


class Stock:
    def __init__(self, name):
        self.model, self.tokenizer, config = mlx_lm.load(name, return_config=True)
        self.width = config["vocab_size"]
        info = xgrammar.TokenizerInfo.from_huggingface(self.tokenizer._tokenizer, vocab_size=self.width)
        self.compiler = xgrammar.GrammarCompiler(info)

    def answer(self, prompt, schema, max_tokens):
        matcher = xgrammar.GrammarMatcher(self.compiler.compile_json_schema(schema, any_whitespace=False))
        mask = np.zeros((1, -(-self.width // 32)), np.int32)
        first = True

        def constrain(tokens, logits):
            nonlocal first
            if not first:
                matcher.accept_token(tokens[-1].item())
            first = False
            if matcher.is_terminated():
                return logits
            matcher.fill_next_token_bitmask(mask)
            return apply_token_bitmask_mlx(mx.array(mask), logits, self.width)

        tokens = self.tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        parts = list(
            mlx_lm.stream_generate(
                self.model, self.tokenizer, tokens, max_tokens=max_tokens, logits_processors=[constrain]
            )
        )
        return "".join(part.text for part in parts), parts[-1].generation_tokens


def tuned_answer(llm, prompt, schema, max_tokens):
    with llm.stream(prompt, output=schema, describe=False, max_tokens=max_tokens) as stream:
        pieces = []
        try:
            pieces.extend(chunk.text for chunk in stream)
        except maskloop.AnswerError as error:
            print(f"  refused by the final check: {error}")
            return error.text, len(pieces)
    return stream.result.text, stream.result.usage.completion_tokens


def is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except json.JSONDecodeError:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help='JSON lines, each with a "prompt" and a "schema"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, help="use only the first requests")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.data.read_text().splitlines()][: arguments.limit]

    with maskloop.load(arguments.model) as llm:
        sides = {"maskloop": lambda *request: tuned_answer(llm, *request), "stock": Stock(arguments.model).answer}
        for answer in sides.values():
            answer("Warm up.", {"type": "boolean"}, 4)
        runs = {name: [] for name in sides}
        for index, row in enumerate(rows):
            for name in sorted(sides, reverse=index % 2):
                started = time.perf_counter()
                text, tokens = sides[name](row["prompt"], row["schema"], arguments.max_tokens)
                runs[name].append({"seconds": time.perf_counter() - started, "text": text, "tokens": tokens})
            print(index, *(f"{name} {run[-1]['seconds']:.1f} s" for name, run in runs.items()), sep="  ", flush=True)

    for name, run in runs.items():
        seconds, tokens = (sum(request[key] for request in run) for key in ("seconds", "tokens"))
        valid = sum(is_valid(request["text"], row["schema"]) for request, row in zip(run, rows, strict=True))
        print(f"{name}: {seconds / len(rows):.2f} s a request, {tokens} tokens, {valid} of {len(rows)} valid")
    pairs = list(zip(runs["maskloop"], runs["stock"], strict=True))
    ratios = [stock["seconds"] / ours["seconds"] for ours, stock in pairs]
    total = sum(stock["seconds"] for _, stock in pairs) / sum(ours["seconds"] for ours, _ in pairs)
    print(f"same text: {sum(ours['text'] == stock['text'] for ours, stock in pairs)} of {len(rows)}")
    print(
        f"speed-up: {total:.2f} in total (target 3.5); median {statistics.median(ratios):.2f}, least {min(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
