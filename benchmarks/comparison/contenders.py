"""The contenders that run the model in Python. Each imports its own libraries, so that its memory holds no others.

A contender is an async context manager with `pid`, the process that runs the model, `weight_bytes`, and three calls:
`prepare` (untimed, before a cell), `answer`, and `passes` (a running count of the model's passes).
"""

import os
import sys
import time
from pathlib import Path

from comparison.records import Answer, UnfairError


class Maskloop:
    def __init__(self, model, streamed, checkout=None, **settings):
        sys.path[:0] = [str(checkout)] if checkout else []
        import maskloop

        if checkout and not Path(maskloop.__file__).is_relative_to(checkout):
            raise UnfairError(f"{checkout} is no checkout of maskloop")
        self.pid = os.getpid()
        self._streamed = streamed
        self._opening = maskloop.Runtime.open(model, **settings)
        self._refused = maskloop.AnswerError

    async def __aenter__(self):
        self._runtime = await self._opening.__aenter__()
        self.weight_bytes = self._runtime._model_info().weight_bytes
        return self

    async def __aexit__(self, *error):
        return await self._opening.__aexit__(*error)

    async def prepare(self, primer, requests, clients):
        await self.answer(primer)

    def passes(self):
        return self._runtime.stats().steps

    async def answer(self, request):
        options = {"output": request.schema, "describe": False, "max_tokens": request.max_tokens}
        started, first = time.perf_counter(), None
        try:
            if self._streamed:
                async with self._runtime.stream(request.messages, **options) as stream:
                    async for _ in stream:
                        first = first or time.perf_counter() - started
                result = stream.result
            else:
                result = await self._runtime.generate(request.messages, **options)
        except self._refused as error:
            seconds = time.perf_counter() - started
            return Answer(text=error.text, first_token=first, seconds=seconds, sampled=None, passes=None, cached=None)
        usage = result.usage
        if usage.prompt_tokens != len(request.prompt):
            raise UnfairError(f"maskloop read {usage.prompt_tokens} prompt tokens, the others {len(request.prompt)}")
        return Answer(
            text=result.text,
            first_token=first,
            seconds=time.perf_counter() - started,
            sampled=usage.completion_tokens,
            passes=usage.forward_passes,
            cached=usage.cached_tokens,
        )


class Stock:
    """`mlx_lm.stream_generate` with an xgrammar logits processor. It blocks, so it serves one client."""

    def __init__(self, model):
        import mlx_lm
        import xgrammar
        from mlx.utils import tree_flatten

        self.pid = os.getpid()
        self._model, self._tokenizer, config = mlx_lm.load(model, return_config=True)
        self._width = config["vocab_size"]
        self.weight_bytes = sum(weight.nbytes for _, weight in tree_flatten(self._model.parameters()))
        info = xgrammar.TokenizerInfo.from_huggingface(self._tokenizer._tokenizer, vocab_size=self._width)
        self._compiler = xgrammar.GrammarCompiler(info)
        self._passes = 0

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def prepare(self, primer, requests, clients):
        """It has no prompt cache to fill."""

    def passes(self):
        return self._passes

    async def answer(self, request):
        import mlx_lm

        started, first, pieces = time.perf_counter(), None, []
        processors = [self._count] if request.schema is None else [self._count, self._masks(request.schema)]
        for part in mlx_lm.stream_generate(
            self._model, self._tokenizer, request.prompt, max_tokens=request.max_tokens, logits_processors=processors
        ):
            first = first or time.perf_counter() - started
            pieces.append(part.text)
        self._passes += 1  # All of the prompt but its last token, which gives no logits.
        return Answer(
            text="".join(pieces),
            first_token=first,
            seconds=time.perf_counter() - started,
            sampled=part.generation_tokens,
            passes=part.generation_tokens,
            cached=0,
        )

    def _count(self, tokens, logits):
        self._passes += 1
        return logits

    def _masks(self, schema):
        import mlx.core as mx
        import numpy as np
        import xgrammar
        from xgrammar.kernels.apply_token_bitmask_mlx import apply_token_bitmask_mlx

        matcher = xgrammar.GrammarMatcher(self._compiler.compile_json_schema(schema, any_whitespace=False))
        mask = np.zeros((1, -(-self._width // 32)), np.int32)
        first = True

        def constrain(tokens, logits):
            nonlocal first
            if not first:
                matcher.accept_token(tokens[-1].item())
            first = False
            if matcher.is_terminated():
                return logits
            matcher.fill_next_token_bitmask(mask)
            return apply_token_bitmask_mlx(mx.array(mask), logits, self._width)

        return constrain
