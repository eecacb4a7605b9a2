"""Milliseconds for one forward pass on a Linux CPU: the decoder against mlx-lm's model on the kernel ("layers").

Everything that is compared takes turns in one run, since a machine's speed drifts by more than most differences.
Shapes are rows x positions, after 32 tokens of context. A prompt's chunk wants one position's logits; the others
want all. The quantised models are made by `quantize`. `--instructions` chooses another of the CPU's sets.

The second table asks whether a short row pays for a neighbour's context. It shouldn't: joining a long row
should add no more than joining another short one.
"""

import argparse
import statistics
import time
from functools import partial

import mlx_lm
from defaults import MODEL
from mlx_lm.models import llama

from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment

SHAPES = [(1, 1), (1, 6), (4, 1), (4, 6), (1, 96)]
SHORT, LONG, CHUNK = 32, 8000, 128


def network(name):
    return mlx_lm.load(name, lazy=True)[0]


def layers(model, kernel, quantize):
    tune(model, kernel, quantize)
    return MlxForward(model, on_kernel=True)


def small():
    """Plain MLX would take many minutes over a real model's long prompt."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    return llama.Model(llama.ModelArgs("llama", num_hidden_layers=2, rms_norm_eps=1e-5, vocab_size=1024, **shape))


def run(forward, caches, positions, wanted):
    forward.forward([Segment(cache, range(100, 100 + positions), wanted) for cache in caches])


def filled(forward, tokens):
    cache = forward.new_cache()
    while cache.length < tokens:
        run(forward, [cache], min(CHUNK, tokens - cache.length), 0)
    return cache


def timed(forward, caches, positions=1):
    """Leaves the caches as they were."""
    started = time.perf_counter()
    run(forward, caches, positions, positions if positions < SHORT else 1)
    elapsed = time.perf_counter() - started
    for cache in caches:
        cache.rewind(cache.length - positions)
    return elapsed * 1e3


def medians(trials, rounds):
    """The first round only warms up."""
    times = [[trial() for trial in trials.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(trials, map(statistics.median, zip(*times, strict=True)), strict=True))


def show(label, cells):
    print(f"{label:28}", *(f"{cell:>14}" if isinstance(cell, str) else f"{cell:14.2f}" for cell in cells))


def table_of_shapes(name, kernel, rounds):
    paths = {"layers": layers, "decoder": Decoder}
    forwards = {
        (path, bits): paths[path](network(name), kernel, bits if bits < 16 else None)
        for path in paths
        for bits in (16, 8, 4)
    }
    caches = {key: [filled(forward, SHORT) for _ in range(4)] for key, forward in forwards.items()}
    columns = [
        medians({key: partial(timed, forwards[key], caches[key][:rows], positions) for key in forwards}, rounds)
        for rows, positions in SHAPES
    ]
    show("", [f"{rows} x {positions}" for rows, positions in SHAPES])
    for path, bits in forwards:
        show(f"{path}, {bits} bits", [times[path, bits] for times in columns])
    for bits in (16, 8, 4):
        show(f"layers / decoder, {bits} bits", [times["layers", bits] / times["decoder", bits] for times in columns])
    for path, bits in forwards:
        if bits < 16:
            show(f"{path}, {bits} bits / 16", [times[path, bits] / times[path, 16] for times in columns])


def table_of_neighbours(name, kernel, rounds):
    show("", ["short", "short + short", "long", "long + short", "added to short", "added to long"])
    forwards = {"decoder": Decoder(network(name), kernel), "plain MLX, a small model": MlxForward(small())}
    for label, forward in forwards.items():
        short, other, long = (filled(forward, tokens) for tokens in (SHORT, SHORT, LONG))
        steps = [[other], [other, short], [long], [long, short]]
        times = medians({i: partial(timed, forward, caches) for i, caches in enumerate(steps)}, 10 * rounds)
        show(label, [*times.values(), times[1] - times[0], times[3] - times[2]])


def main():
    tables = {"shapes": table_of_shapes, "neighbours": table_of_neighbours}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--table", choices=tables, help="default: both")
    parser.add_argument("--instructions", choices=Kernel().sets)
    arguments = parser.parse_args()
    for table in [arguments.table] if arguments.table else tables:
        tables[table](arguments.model, Kernel(instructions=arguments.instructions), arguments.rounds)


if __name__ == "__main__":
    main()
