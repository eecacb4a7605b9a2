"""Quantising on the kernel, with a trained model, whose large inputs no random one has."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from maskloop.engine.backends.cpu import calibration, layers
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = needs_kernel

TEXT = """The harbour at Lerwick was quiet on the morning of 9 May. Two boats had come in before dawn, and their crews
were sorting herring into crates while the gulls waited on the roof of the ice plant. A clerk wrote down each weight,
because the buyers from Aberdeen would pay by the kilogram: 412 for the first boat, and 1,036 for the second. By noon
the wind had turned, the ferry was late, and nobody expected the third boat before Thursday."""


@pytest.fixture(scope="module")
def divergence():
    """Gives the mean KL divergence from the checkpoint in float32."""
    folder = files.locate(tiny.real_model())
    tokens = mlx_lm.utils.load_tokenizer(folder).encode(TEXT)

    def logprobs(path, quantize):
        network, config = mlx_lm.utils.load_model(folder, lazy=True)
        if quantize is None:
            network.set_dtype(mx.float32)
        if path == "decoder":
            backend = Decoder(network, Kernel(), quantize, config["bos_token_id"])
        else:
            layers.tune(network, Kernel(), quantize, config["bos_token_id"])
            backend = MlxForward(network, on_kernel=True)
        logits = backend.forward([Segment(backend.new_cache(), tokens, len(tokens))]).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    exact = logprobs("decoder", None)
    return lambda *arguments: (np.exp(exact) * (exact - logprobs(*arguments))).sum(axis=1).mean()


@pytest.mark.parametrize("path", ["decoder", "layers"])
def test_8_bits_hardly_change_the_model(divergence, path):
    assert 0 < divergence(path, 8) < 0.004


@pytest.mark.parametrize("path", ["decoder", "layers"])
def test_calibration_halves_what_4_bits_lose(divergence, path, monkeypatch):
    calibrated = divergence(path, 4)
    for module in (calibration, layers):
        monkeypatch.setattr(module, "balance_for", lambda _: None)
    assert calibrated < min(0.15, divergence(path, 4) / 2)


@pytest.mark.parametrize("squares", [[0, 0, 5], [1, np.nan, 1], [1, np.inf, 1]])
def test_a_sample_that_shows_nothing_gives_no_balance(squares):
    assert calibration.balance_for(np.array(squares, np.float32)) is None


@pytest.mark.parametrize(("vocabulary", "bos"), [(1, None), (300, 300), (300, -1), (300, 299)])
def test_the_sample_stays_inside_the_vocabulary(vocabulary, bos):
    tokens = calibration.sample_tokens(vocabulary, bos)
    assert 0 <= tokens.min() <= tokens.max() < vocabulary
    assert (tokens[0, 0] == bos) == (bos == 299)
