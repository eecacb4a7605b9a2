"""A stand-in for a model, that says one of a few texts. The engine, the actors and xgrammar around it are real.

A tiny MLX model sees only the last token, and so can't be made to mean a date or a path.
"""

import copy
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from maskloop import Runtime
from maskloop.engine.loop import Engine
from maskloop.grammar.compile.compiler import Compiler
from maskloop.images.tiles import Tile
from tests.support import gated, tiny

FLOOR = 1e-7


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Memory:
    """The tokens so far, in place of their keys and values."""

    trims = cuts_anywhere = True
    nbytes = 0

    def __init__(self):
        self.tokens = []

    @property
    def length(self):
        return len(self.tokens)

    def rewind(self, length):
        del self.tokens[length:]

    def clone(self):
        return copy.deepcopy(self)

    fork = clone

    def settle(self, **_):
        pass

    checkpoint = drop_checkpoint = compact = close = settle


class Speaker:
    """It goes on, a byte at a time, with the texts whose starts end as its answer so far does. Longer matches win."""

    few, asynchronous = 0, False

    def __init__(self, texts, vocabulary):
        self._texts = {b"\0" + text.encode(): weight for text, weight in texts.items()}
        self._pieces = vocabulary.tokens

    def new_cache(self):
        return Memory()

    def tidy(self):
        pass

    def forward(self, segments):
        rows = []
        for segment in segments:
            tokens = segment.cache.tokens
            tokens += segment.tokens
            rows += [self.logits(tokens[: len(tokens) - back]) for back in reversed(range(segment.wanted))]
        return np.array(rows, np.float32).reshape(-1, tiny.WIDTH)

    def logits(self, tokens):
        said = (
            b"\0" + b"".join(self._pieces[token] for token in tokens[tokens.index(tiny.TURN) + 1 :])
            if tiny.TURN in tokens
            else b""
        )
        chances = np.full(tiny.WIDTH, FLOOR)
        for size in range(len(said), 0, -1):
            places = [(text, text.find(said[-size:]) + size) for text in self._texts if said[-size:] in text]
            for text, end in places:
                chances[text[end] if end < len(text) else tiny.EOS] += self._texts[text]
            if places:
                break
        return np.log(chances / chances.sum())


@asynccontextmanager
async def speaking(texts, intake, vocabulary):
    """Gives a call that answers a prompt, having checked that a stream gives the same. `texts` may have weights."""
    texts = texts if isinstance(texts, dict) else {texts: 1}
    engine, compiler = gated.GatedEngine(), gated.GatedCompiler()
    engine.inner, compiler.inner = Engine(Speaker(texts, vocabulary), vocabulary), Compiler(vocabulary)
    host = gated.host_for(engine, compiler, 10_000, prefill_tokens=64)

    async def prepare(prompt, output, options):
        request = intake.prepare(f"{prompt}<turn>", output, options | {"raw": True, "images": None})
        blanks = tuple(Tile(0, 0, 0, (0, 0), b"", b"") for _ in options.get("images", ()))  # It only has to have some.
        return replace(request, row=replace(request.row, tiles=blanks))

    async def ask(output, prompt="", **options):
        result = await runtime.generate(prompt, output=output, **{"max_tokens": 90} | options)
        async with runtime.stream(prompt, output=output, **{"max_tokens": 90} | options) as stream:
            ask.chunks = [chunk.text async for chunk in stream]
        assert ("".join(ask.chunks), stream.result) == (result.text, result)
        return result

    async with host.running():
        runtime = Runtime(host, intake, prepare)
        yield ask
