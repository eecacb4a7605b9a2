"""`classify`, against the answer to a choice; and that answer, against the option that scores best in full."""

import asyncio
import math
from typing import Literal

import maskloop


async def run(runtime, rows, arguments):
    labels = sorted({row["label"] for row in rows})
    examples = [(row["text"], row["label"]) for row in rows[: arguments.examples]]
    rows = rows[arguments.examples :]
    asked = {"output": maskloop.Choice(labels), "system": arguments.instructions}
    plain = await _each(rows, lambda text: runtime.generate(text, **asked))
    scored = await _each(rows, lambda text: runtime.generate(text, confidence=True, **asked))
    classified = await _each(rows, lambda text: runtime.classify(text, labels, arguments.instructions, examples))

    print("| Call | Right | Overruled | Passes for each |\n|---|---|---|---|")
    for name, results in (("generate", plain), ("classify", classified)):
        right = sum(result.value == row["label"] for result, row in zip(results, rows, strict=True))
        overruled = sum(bool(result.overruled) for result in results)
        passes = sum(result.usage.forward_passes for result in results) / len(rows)
        print(f"| {name} | {right} of {len(rows)} | {overruled} | {passes:.1f} |")
    likeliest = sum(
        math.isclose(full.probabilities[result.value], max(full.probabilities.values()), rel_tol=1e-4)
        for result, full in zip(plain, scored, strict=True)
    )
    wrong = [(result, row) for result, row in zip(classified, rows, strict=True) if result.value != row["label"]]
    doubted = sum(result.confidence[""].doubtful for result in classified)
    caught = sum(result.confidence[""].doubtful for result, _ in wrong)
    print(f"\ngenerate gave its likeliest option for {likeliest} of {len(rows)}.")
    print(f"classify doubted {doubted} answers, among them {caught} of its {len(wrong)} wrong ones.")
    for result, row in wrong if arguments.wrong else ():
        print(f"  {row['label']}: {result.value} at {result.probabilities[result.value]:.2f}  {row['text']:.80}")


async def run_many(runtime, rows, arguments):
    labels = sorted({label for row in rows for label in row["labels"]})
    examples = [(row["text"], row["labels"]) for row in rows[: arguments.examples]]
    rows = rows[arguments.examples :]
    system = "\n".join(filter(None, [arguments.instructions, "List the labels that apply to the text."]))
    asked = {"output": list[Literal[*labels]], "system": system, "describe": True, "on_limit": "close"}
    calls = {
        "generate": lambda text: runtime.generate(text, max_tokens=8 * len(labels), **asked),
        "classify": lambda text: runtime.classify(text, labels, arguments.instructions, examples, many=True),
    }
    wanted = {(index, label) for index, row in enumerate(rows) for label in row["labels"]}
    print("| Call | Precision | Recall | F1 |\n|---|---|---|---|")
    for name, call in calls.items():
        given = {(index, label) for index, result in enumerate(await _each(rows, call)) for label in result.value}
        right = len(given & wanted)
        precision, recall, f1 = right / max(len(given), 1), right / len(wanted), 2 * right / (len(given) + len(wanted))
        print(f"| {name} | {precision:.2f} | {recall:.2f} | {f1:.2f} |", flush=True)
        for index, label in sorted(given ^ wanted) if arguments.wrong else ():
            print(f"  {'missed' if (index, label) in wanted else 'added'} {label}: {rows[index]['text']:.80}")


async def _each(rows, call, at_once=64):
    results = []
    for start in range(0, len(rows), at_once):
        results += await asyncio.gather(*(call(row["text"]) for row in rows[start : start + at_once]))
    return results
