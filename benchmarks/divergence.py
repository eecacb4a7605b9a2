"""What `quantize` costs in quality: the KL divergence from the unquantised model, on the CPU decoder.

The reference is the checkpoint in float32. The text is cut into windows of 512 tokens, and the second half of each is
scored, as llama-perplexity does. To compare llama.cpp, give the logits that it saves for the same text:

    llama-perplexity -m model-Q4_0.gguf -f TEXT -c 512 --chunks 12 --save-all-logits Q4_0.logits

Every contender then gets the tokens in those files, and is held to the one reference.
"""

import argparse
from pathlib import Path

import mlx.core as mx
import numpy as np
from defaults import MODEL
from mlx_lm.utils import load_model, load_tokenizer

from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files

WINDOW = 512
FIRST = WINDOW // 2
SCORED = WINDOW - FIRST - 1


class LlamaLogits:
    """After a header and the tokens, each position has a float32 step and floor, and 16 bits for each logprob."""

    def __init__(self, path):
        raw = np.memmap(path, np.uint8, "r")
        window, self._width, windows = map(int, raw[8:20].view(np.int32))
        if bytes(raw[:8]) != b"_logits_" or window != WINDOW:
            raise SystemExit(f"{path} is not from llama-perplexity with -c {WINDOW} and --save-all-logits")
        end = 20 + 4 * window * windows
        self.tokens = raw[20:end].view(np.int32).reshape(windows, window).tolist()
        self._rows = raw[end:].view(np.uint16).reshape(windows, SCORED, -1)

    def logprobs(self, window):
        step, floor = self._rows[window, :, :4].copy().view(np.float32).T[..., None]
        return self._rows[window, :, 4 : 4 + self._width] * step.astype(np.float64) + floor


def decoder(folder, quantize=None, *, exact=False):
    network, config = load_model(folder, lazy=True)
    if exact:
        network.set_dtype(mx.float32)
    return Decoder(network, Kernel(), quantize, config.get("bos_token_id"))


def logprobs(model, tokens):
    logits = model.forward([Segment(model.new_cache(), tokens[:-1], SCORED)]).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(reference, other):
    """For each position, the divergence, and whether the likeliest token is the same."""
    return (np.exp(reference) * (reference - other)).sum(axis=1), reference.argmax(axis=1) == other.argmax(axis=1)


def windows_of(folder, text, count):
    tokens = load_tokenizer(folder).encode(text.read_text(), add_special_tokens=False)
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"{text} has {len(tokens):,} tokens, too few for {count} windows of {WINDOW}")
    return np.reshape(tokens[: count * WINDOW], (count, WINDOW)).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path)
    source.add_argument("--llama", type=Path, nargs="+", default=[], metavar="LOGITS")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=12, help="of --text")
    arguments = parser.parse_args()
    folder, peers = files.locate(arguments.model), {path.name: LlamaLogits(path) for path in arguments.llama}
    texts = [peer.tokens for peer in peers.values()] or [windows_of(folder, arguments.text, arguments.windows)]
    if any(text != texts[0] for text in texts):
        raise SystemExit("the files of logits are for different tokens")

    exact, ours = decoder(folder, exact=True), {f"quantize={bits}": decoder(folder, bits) for bits in (None, 8, 4)}
    found = {name: [] for name in [*ours, *peers]}
    for index, tokens in enumerate(texts[0]):
        reference = logprobs(exact, tokens)
        for name, results in found.items():
            results.append(
                compare(reference, logprobs(ours[name], tokens) if name in ours else peers[name].logprobs(index))
            )
    print(f"{arguments.model}, {len(texts[0]) * SCORED:,} positions, {Kernel().instructions}\n")
    print("| | Mean KL | Its standard error | 99th percentile | Same likeliest token |\n|---|---|---|---|---|")
    for name, results in found.items():
        kl, same = np.concatenate(results, axis=1)
        error = kl.std() / len(kl) ** 0.5
        print(f"| {name} | {kl.mean():.3g} | {error:.2g} | {np.quantile(kl, 0.99):.3g} | {same.mean():.1%} |")


if __name__ == "__main__":
    main()
