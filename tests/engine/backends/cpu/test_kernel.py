import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx import nn

from maskloop.engine.backends.cpu import layers
from maskloop.engine.backends.cpu.kernel import Kernel, PackedMatrix
from maskloop.engine.backends.cpu.layers import PackedLinear, tune
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = needs_kernel


def normal(*shape):
    return mx.random.normal(shape, key=mx.random.key(sum(shape)))


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=1e-4, atol=1e-4)


@given(
    st.integers(1, 90), st.integers(1, 70), st.integers(1, 700), st.sampled_from([mx.bfloat16, mx.float16, mx.float32])
)
def test_the_kernel_multiplies_as_mlx_does(kernel, rows, inputs, outputs, dtype):
    x, weight = normal(rows, inputs), normal(outputs, inputs).astype(dtype)
    matrix = PackedMatrix(kernel, weight)
    assert_close(matrix.apply(np.array(x)), x @ weight.astype(mx.float32).T)
    assert np.array_equal(matrix.rows(np.arange(outputs)), np.array(weight.astype(mx.float32)))


def quantised(inputs, outputs, dtype, **scheme):
    """A layer, and its weights in float32."""
    layer = nn.Linear(inputs, outputs)
    layer.set_dtype(dtype)
    layer = layer.to_quantized(**scheme)
    if scheme.get("mode", "affine") == "affine":
        layer.scales[1, 0] = 0
        floats = [layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)]
    else:
        floats = [layer.scales]
    return layer, mx.dequantize(layer.weight, *floats, **scheme).astype(mx.float32)


@pytest.mark.parametrize(("group", "dtype"), [(32, mx.float16), (64, mx.bfloat16), (128, mx.float32)])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_are_run_as_they_are_stored(kernel, bits, group, dtype):
    layer, weight = quantised(3 * group, 96, dtype, bits=bits, group_size=group)
    matrix, x = PackedMatrix.of(kernel, layer), normal(30, 3 * group)
    assert matrix.nbytes == layer.weight.nbytes + 2 * layer.scales.nbytes + 4 * 96
    assert_close(matrix.apply(np.array(x)), x @ weight.T + layer.bias)
    np.testing.assert_allclose(matrix.rows(np.arange(96)), np.array(weight), atol=1e-6)


@pytest.mark.parametrize("scheme", [{"bits": 3}, {"bits": 6}, {"bits": 4, "mode": "mxfp4"}])
def test_other_quantisations_are_widened(scheme):
    layer, weight = quantised(64, 96, mx.bfloat16, group_size=32, **scheme)
    np.testing.assert_allclose(PackedMatrix.of(Kernel(), layer).rows(np.arange(96)), np.array(weight), atol=2e-3)


@pytest.mark.parametrize("stored", [mx.float32, mx.bfloat16, mx.float16, 4, 8])
def test_a_row_is_the_same_to_the_bit_in_any_batch(kernel, stored):
    if isinstance(stored, int):
        matrix = PackedMatrix.of(kernel, quantised(96, 70, mx.float16, bits=stored, group_size=32)[0])
    else:
        matrix = PackedMatrix(kernel, normal(70, 96).astype(stored))
    x = np.array(normal(200, 96))
    alone = np.stack([matrix.apply(row) for row in x])
    for rows in [*range(1, 27), 200]:
        assert np.array_equal(matrix.apply(x[:rows]), alone[:rows])


@pytest.mark.parametrize("columns", [[], [0], [5, 6, 100, 202]])
def test_a_layer_can_give_only_some_of_its_outputs(kernel, columns):
    plain, x = nn.Linear(40, 203), normal(2, 3, 40)
    layer = PackedLinear(kernel, plain)
    every = np.array(layer(x))
    assert_close(every, plain(x))
    layer.only = np.array(columns, np.intp)
    assert np.array_equal(np.array(layer(x)), every[..., columns])


@pytest.mark.parametrize("stray", [-1, 8])
def test_an_id_outside_the_matrix_never_reaches_the_c_code(stray):
    matrix, ids = PackedMatrix(Kernel(), normal(8, 8)), np.array([0, stray])
    with pytest.raises(ValueError, match=f"id {stray} is outside"):
        matrix.rows(ids)
    with pytest.raises(ValueError, match=f"id {stray} is outside"):
        matrix.apply(np.zeros(8, np.float32), ids)


def test_scales_that_disagree_with_their_weights_are_refused():
    layer, _ = quantised(64, 8, mx.float16, bits=4, group_size=32)
    layer.group_size = 64
    with pytest.raises(ValueError, match="can't have"):
        PackedMatrix.of(Kernel(), layer)


def test_input_of_the_wrong_width_never_reaches_the_c_code():
    with pytest.raises(ValueError, match="8 inputs was given 4"):
        PackedMatrix(Kernel(), normal(8, 8)).apply(np.zeros((2, 4), np.float32))


@pytest.mark.parametrize("sinks", [None, normal(6)])
@pytest.mark.parametrize("mask", [None, "causal", "window", "additive"])
@pytest.mark.parametrize(("positions", "seen"), [(1, 1), (1, 70), (5, 5), (11, 300)])
def test_attention_agrees_with_mlx(kernel, positions, seen, mask, sinks):
    q, k, v = normal(1, 6, positions, 20), normal(1, 2, seen + 3, 20)[:, :, :seen], normal(1, 2, seen, 12)
    distance = mx.arange(seen - positions, seen)[:, None] - mx.arange(seen)
    mask = {"window": (distance >= 0) & (distance < 3), "additive": normal(1, 6, positions, seen)}.get(mask, mask)
    options = {"scale": 0.3, "mask": mask, "sinks": sinks}
    assert_close(layers.attention(kernel, q, k, v, **options), mx.fast.scaled_dot_product_attention(q, k, v, **options))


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


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_runs_on_the_kernel(bits):
    plain, tuned = tiny.model("qwen2"), tiny.model("qwen2")
    for network in (plain, tuned):
        nn.quantize(network, 32, bits)
    assert tune(tuned, Kernel()) > 0
    np.testing.assert_allclose(tiny.solo_logits(tuned, [1, 2, 3]), tiny.solo_logits(plain, [1, 2, 3]), atol=1e-4)


def test_tuning_one_model_leaves_the_others_alone():
    other = tiny.model("mixtral")
    kinds = [type(module) for module in other.modules()]
    tune(tiny.model("mixtral"), Kernel())
    assert [type(module) for module in other.modules()] == kinds
