"""A choice's answer, against the option that scores best when every one is scored in full."""

import math

import maskloop


async def run(runtime, rows, arguments):
    choice = maskloop.Choice(sorted({row["label"] for row in rows}))
    right = likeliest = overruled = passes = 0
    for row in rows:
        result = await runtime.generate(row["text"], output=choice)
        shares = (await runtime.generate(row["text"], output=choice, confidence=True)).probabilities
        right += result.value == row["label"]
        likeliest += math.isclose(shares[result.value], max(shares.values()), rel_tol=1e-4)
        overruled += bool(result.overruled)
        passes += result.usage.forward_passes
        if arguments.wrong and result.value != row["label"]:
            print(f"  {row['label']}: {result.value} at {shares[result.value]:.2f} {result.overruled}", flush=True)
    print("| The likeliest option | Right | Overruled | Passes for each |\n|---|---|---|---|")
    print(f"| {likeliest} of {len(rows)} | {right} | {overruled} | {passes / len(rows):.1f} |")
