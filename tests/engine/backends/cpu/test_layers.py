"""mlx-lm's own models on the kernel's layers, against MLX's operations."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU

from maskloop.engine.backends.cpu import layers
from maskloop.engine.backends.cpu.jobs import Activation
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import PackedExperts, PackedLinear, tune
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = needs_kernel


def normal(*shape):
    return mx.random.normal(shape, key=mx.random.key(sum(shape)))


def assert_close(ours, theirs, error=1e-4):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=error, atol=error)


@pytest.mark.parametrize("columns", [[], [0], [5, 6, 100, 202]])
def test_a_layer_can_give_only_some_of_its_outputs(kernel, columns):
    plain, x = nn.Linear(40, 203), normal(2, 3, 40)
    layer = PackedLinear(kernel, plain)
    every = np.array(layer(x))
    assert_close(every, plain(x))
    layer.only = np.array(columns, np.intp)
    assert np.array_equal(np.array(layer(x)), every[..., columns])


@pytest.mark.parametrize("positions", [1, 40], ids=["unsorted", "sorted"])
@pytest.mark.parametrize(("bits", "error"), [(None, 1e-5), (8, 0.02), (4, 0.02)])
def test_a_mixtures_experts_run_on_the_kernel(kernel, positions, bits, error):
    def experts():
        mx.random.seed(1)
        built = SwitchGLU(64, 96, 5, bias=True)
        built.up_proj.bias = normal(5, 96)
        if bits:
            nn.quantize(built, 32, bits)
        return built

    ours, x, chosen = experts(), normal(1, positions, 64), mx.argsort(normal(1, positions, 5))[..., :2]
    tune(ours, kernel)
    assert isinstance(ours.down_proj, PackedExperts)
    assert tiny.errors(ours(x, chosen), experts()(x, chosen)).max() < error


def test_experts_that_would_have_to_be_widened_stay_with_mlx():
    experts = SwitchGLU(64, 96, 5)
    nn.quantize(experts, 32, 4, mode="mxfp4")
    assert tune(experts, Kernel()) == 0
    assert isinstance(experts.up_proj, QuantizedSwitchLinear)


@pytest.mark.parametrize("sinks", [None, normal(6)])
@pytest.mark.parametrize("mask", [None, "causal", "window", "additive"])
@pytest.mark.parametrize(("positions", "seen"), [(1, 1), (1, 70), (5, 5), (11, 300), (290, 300)])
def test_attention_agrees_with_mlx(kernel, positions, seen, mask, sinks):
    q, k, v = normal(1, 6, positions, 20), normal(1, 2, seen + 3, 20)[:, :, :seen], normal(1, 2, seen, 12)
    distance = mx.arange(seen - positions, seen)[:, None] - mx.arange(seen)
    mask = {"window": (distance >= 0) & (distance < 3), "additive": normal(1, 6, positions, seen)}.get(mask, mask)
    options = {"scale": 0.3, "mask": mask, "sinks": sinks}
    expected = mx.fast.scaled_dot_product_attention(q, k, v, **options)
    assert_close(layers.attention(kernel, q, k, v, **options), expected, 5e-4)


@pytest.mark.parametrize("size", [16, 64, 256])
@pytest.mark.parametrize(("scale", "outlier"), [(0.05, 1), (1, 1), (3, 1), (1, 20)])
def test_attention_is_as_precise_as_with_a_float16_cache(kernel, size, scale, outlier):
    q, k, v = (
        normal(1, 4, 9, size),
        normal(1, 2, 500, size) + outlier * (mx.arange(size) == 3),
        normal(2, 500, size)[None],
    )
    attend = partial(mx.fast.scaled_dot_product_attention, scale=scale / size**0.5)
    expected, halved = attend(q, k, v), attend(q, *(each.astype(mx.float16).astype(mx.float32) for each in (k, v)))
    ours = layers.attention(kernel, q, k, v, scale=scale / size**0.5)
    assert tiny.errors(ours, expected).mean() < tiny.errors(halved, expected).mean()


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_keys_and_values_far_outside_float16s_range_keep_their_precision(kernel, size):
    q, k, v = normal(1, 2, 3, 128) / size, normal(1, 1, 90, 128) * size, normal(1, 1, 90, 127) * size
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.1)
    assert tiny.errors(layers.attention(kernel, q, k, v, scale=0.1), expected).max() < 1e-3


def test_the_largest_products_of_16_bits_dont_overflow(kernel):
    k = mx.concatenate([mx.ones((1, 1, 64, 256)), -mx.ones((1, 1, 64, 256))], axis=2)
    assert_close(layers.attention(kernel, mx.ones((1, 1, 1, 256)), k, k), mx.ones((1, 1, 1, 256)), 1e-3)


def test_a_query_is_the_same_to_the_bit_in_a_chunk_and_alone(kernel):
    q, k, v = normal(1, 6, 80, 16) * 9, normal(1, 2, 80, 16), normal(1, 2, 80, 24)
    chunk = layers.attention(kernel, q, k, v, mask="causal")
    for end in range(1, 81):
        alone = layers.attention(kernel, q[:, :, end - 1 : end], k[:, :, :end], v[:, :, :end])
        assert mx.array_equal(alone, chunk[:, :, end - 1 : end])


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("offset", [0, 9, mx.array(4)])
@pytest.mark.parametrize("periods", [{"base": 500.0}, {"base": None, "freqs": mx.array([1, 3, 9, mx.inf])}])
def test_rope_agrees_with_mlx(traditional, offset, periods):
    x = normal(1, 5, 3, 12).transpose(0, 2, 1, 3)
    options = {"traditional": traditional, "scale": 0.5, "offset": offset, **periods}
    assert_close(layers.rope(x, 8, **options), mx.fast.rope(x, 8, **options))


def test_norm_and_activation_agree_with_mlx():
    x = normal(3, 40) * 60
    assert_close(layers.rms_norm(x, normal(40), 1e-5), mx.fast.rms_norm(x, normal(40), 1e-5))
    assert_close(layers.swiglu(x, x[::-1]), nn.silu(x) * x[::-1])
    assert_close(layers.layer_norm(x + 9, normal(40), x[0], 1e-5), mx.fast.layer_norm(x + 9, normal(40), x[0], 1e-5))
    assert_close(layers.gelu(x / 30), nn.gelu(x / 30))


@pytest.mark.parametrize(("activation", "oracle"), [(Activation.SILU, nn.silu), (Activation.GELU, nn.gelu_approx)])
@pytest.mark.parametrize("shape", [(1,), (3, 2731)])
def test_the_kernels_activations_agree_with_mlx(kernel, activation, oracle, shape):
    for x in (normal(*shape), normal(*shape).T * 200):
        assert_close(layers.activate(kernel, activation, x), oracle(x))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_runs_on_the_kernel(bits):
    plain, tuned = tiny.model("qwen2"), tiny.model("qwen2")
    for network in (plain, tuned):
        nn.quantize(network, 32, bits)
    assert tune(tuned, Kernel()) > 0
    assert tiny.errors(tiny.solo_logits(tuned, [1, 2, 3]), tiny.solo_logits(plain, [1, 2, 3])).max() < 0.02


def test_tuning_one_model_leaves_the_others_alone():
    other = tiny.model("mixtral")
    kinds = [type(module) for module in other.modules()]
    tune(tiny.model("mixtral"), Kernel())
    assert [type(module) for module in other.modules()] == kinds
