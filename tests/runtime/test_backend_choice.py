"""The choice of a backend, from the caller to the loader and the log."""

import asyncio
import datetime
import logging
from functools import partial

import pytest

import maskloop
from maskloop.engine.model import loading
from tests.conftest import needs_kernel
from tests.support import tiny


@pytest.mark.parametrize("backend", ["cuda", "MLX", "", 0, ["cpu"]])
def test_a_wrong_backend_is_refused_before_the_model_is_looked_for(backend, tmp_path):
    with pytest.raises(ValueError, match='backend must be "mlx" or "cpu"'):
        maskloop.load(tmp_path, backend=backend)


def test_the_flag_reaches_the_loader_and_the_choice_is_logged(run, monkeypatch, caplog):
    calls = []

    def load(*given, real=loading.load, **named):
        calls.append((named["backend"], real(*given, **named)))
        return calls[-1][1]

    monkeypatch.setattr(loading, "load", load)
    with caplog.at_level(logging.INFO, "maskloop"):
        assert run("--backend", "mlx", "--regex", "ok", "go")[:2] == (0, "ok\n")
    ((asked, loaded),) = calls
    assert asked == "mlx"
    assert f'event="backend chosen" backend={loaded.backend} seats={loaded.seats}' in caplog.messages


@needs_kernel
@pytest.mark.parametrize("architecture", ["gemma3_text", "granitemoe"])
async def test_both_backends_give_the_same_answers_far_past_a_sliding_window(tmp_path, architecture):
    """Searching, scoring and a shared prefix each go back to, or start from, a cache whose old pages are gone."""
    folder = tiny.save(tmp_path, tiny.model(architecture), tiny.config(architecture))
    start = "It was a dark night. " * 15
    outputs = [maskloop.Choice(["abcd", "abab", "yes"]), datetime.date, maskloop.Regex("(ab|cd| yes){20}")]

    async def answers(backend):
        async with maskloop.Runtime.open(folder, backend=backend) as runtime:
            asks = [
                partial(runtime.generate, start + end, output=each, confidence=True) for each in outputs for end in "ab"
            ]
            return [await asks[0](), *await asyncio.gather(*(ask() for ask in asks))]

    ours, theirs = await answers("cpu"), await answers("mlx")
    assert [result.text for result in ours] == [result.text for result in theirs]
    assert ours[0].probabilities == pytest.approx(theirs[0].probabilities, rel=0.01)
    assert any(result.usage.cached_tokens > 300 for result in ours)
