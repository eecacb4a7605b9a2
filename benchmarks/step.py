"""What one decoding step asks of a device, beside mlx-lm's `BatchGenerator` in the same run. It needs no GPU.

The model is a 36-layer Qwen3 with small random weights, on the "mlx" backend: the counts don't depend on the widths.
Each row has its own prompt length and temperature, and each of maskloop's its own schema. Figures are medians over the
steps in which every row decodes.
"""

import argparse
import asyncio
import io
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import maskloop.engine.backends.mlx.prelude

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler

import maskloop
from maskloop.engine.loop import Engine

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import tiny

LAYERS = 36
ROWS = (1, 4, 16)
MOST_OPERATIONS = 1.5
FIGURES = {
    "operations": "Operations in the graph",
    "attention": "Attention calls",
    "eval": "Blocking evaluations",
    "async_eval": "Asynchronous evaluations",
    "milliseconds": "Python's time, ms",
}


class Meter:
    """Counts what each step gives MLX. Python's time is the thread's CPU time outside evaluations."""

    def __init__(self):
        self.steps = []
        self._counts = Counter()

    @contextmanager
    def watching(self):
        attend = mx.fast.scaled_dot_product_attention

        def attention(*arguments, **options):
            self._counts["attention"] += 1
            return attend(*arguments, **options)

        with (
            patch.multiple(mx, eval=self._counted("eval"), async_eval=self._counted("async_eval")),
            patch.object(mx, "synchronize", self._counted("synchronize", "eval")),
            patch.object(mx.fast, "scaled_dot_product_attention", attention),
        ):
            yield self

    @contextmanager
    def step(self):
        self._counts = counts = Counter(milliseconds=-1e3 * time.thread_time())
        yield
        counts["milliseconds"] += 1e3 * time.thread_time()
        self.steps.append(counts)

    def medians(self):
        return {name: statistics.median(step[name] for step in self.steps) for name in FIGURES}

    def _counted(self, name, figure=None):
        real = getattr(mx, name)

        def evaluate(*trees):
            began, graph = time.thread_time(), io.StringIO()
            if arrays := [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]:
                mx.export_to_dot(graph, *arrays)
            operations = graph.getvalue().count("shape=rectangle")
            real(*trees)
            self._counts.update({"operations": operations, figure or name: 1})
            self._counts["milliseconds"] -= 1e3 * (time.thread_time() - began)

        return evaluate


def prompt(row):
    return "Describe it. " + "Well? " * row


def temperature(row):
    return 0.5 + row / 32


def theirs(network, rows, tokens):
    generator = BatchGenerator(network, max_tokens=tokens)
    samplers = [make_sampler(temperature(row)) for row in range(rows)]
    generator.insert([list(prompt(row).encode()) for row in range(rows)], samplers=samplers)
    while len(generator.next_generated()) < rows:
        pass
    with Meter().watching() as meter:
        for _ in range(tokens // 2):
            with meter.step():
                generator.next_generated()
    generator.close()
    return meter.medians()


async def ours(runtime, rows, tokens):
    step = Engine._step

    def measured(engine, batch, deliver):
        if len(batch) < rows or not all(sequence.answered and sequence.input.unfed == 1 for sequence in batch):
            return step(engine, batch, deliver)
        with meter.step():
            return step(engine, batch, deliver)

    def ask(row):
        text = {"type": "string", "pattern": f"^[a-z ]{{{4 * tokens + row}}}$"}
        schema = {"type": "object", "properties": {f"text {row}": text}, "required": [f"text {row}"]}
        return runtime.generate(
            prompt(row), raw=True, output=schema, temperature=temperature(row), seed=row, max_tokens=tokens
        )

    with Meter().watching() as meter, patch.object(Engine, "_step", measured):
        await asyncio.gather(*map(ask, range(rows)))
    return meter.medians()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=60, help="in each answer")
    tokens = parser.parse_args().tokens
    shape = {"num_hidden_layers": LAYERS, "max_position_embeddings": 1024}
    network, columns = tiny.model("qwen3", **shape), {}
    with tempfile.TemporaryDirectory() as folder:
        tiny.save(Path(folder), network, tiny.config("qwen3", **shape))
        async with maskloop.Runtime.open(folder, backend="mlx") as runtime:
            for rows in ROWS:
                columns[rows] = await ours(runtime, rows, tokens), theirs(network, rows, tokens)

    print("| For one decoding step: maskloop / mlx-lm |", " | ".join(f"{rows} rows" for rows in ROWS), "|")
    print("|---" * (1 + len(ROWS)) + "|")
    for name, title in FIGURES.items():
        digits = int(name == "milliseconds")
        cells = (" / ".join(f"{side[name]:,.{digits}f}" for side in pair) for pair in columns.values())
        print(f"| {title} |", " | ".join(cells), "|")
    own, peer = columns[ROWS[-1]]
    ratio = own["operations"] / peer["operations"]
    is_met = ratio <= MOST_OPERATIONS and own["attention"] == LAYERS and own["eval"] == 1
    print(
        f"\nAt {ROWS[-1]} rows, {ratio:.2f} times mlx-lm's operations. The targets are {'met' if is_met else 'missed'}."
    )
    return not is_met


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
