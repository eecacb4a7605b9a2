import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx import nn

from maskloop.engine.cpu import ops
from maskloop.engine.cpu.kernel import Kernel
from maskloop.engine.cpu.layers import tune
from maskloop.engine.cpu.matrix import PackedMatrix
from tests import tiny
from tests.conftest import needs_kernel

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


def test_a_row_is_the_same_to_the_bit_in_any_batch(kernel):
    matrix, x = PackedMatrix(kernel, normal(200, 96).astype(mx.bfloat16)), np.array(normal(23, 96))
    alone = np.stack([matrix.apply(row) for row in x])
    for rows in range(1, 24):
        assert np.array_equal(matrix.apply(x[:rows]), alone[:rows])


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
    assert_close(ops.attention(kernel, q, k, v, **options), mx.fast.scaled_dot_product_attention(q, k, v, **options))


def test_a_query_is_the_same_to_the_bit_in_a_chunk_and_alone(kernel):
    q, k, v = normal(1, 6, 50, 16) * 9, normal(1, 2, 50, 16), normal(1, 2, 50, 24)
    chunk = ops.attention(kernel, q, k, v, mask="causal")
    for end in range(1, 51):
        alone = ops.attention(kernel, q[:, :, end - 1 : end], k[:, :, :end], v[:, :, :end])
        assert mx.array_equal(alone, chunk[:, :, end - 1 : end])


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("offset", [0, 9, mx.array(4)])
@pytest.mark.parametrize("periods", [{"base": 500.0}, {"base": None, "freqs": mx.array([1, 3, 9, mx.inf])}])
def test_rope_agrees_with_mlx(traditional, offset, periods):
    x = normal(1, 5, 3, 12).transpose(0, 2, 1, 3)
    options = {"traditional": traditional, "scale": 0.5, "offset": offset, **periods}
    assert_close(ops.rope(x, 8, **options), mx.fast.rope(x, 8, **options))


def test_norm_and_activation_agree_with_mlx():
    x = normal(3, 40) * 60
    assert_close(ops.rms_norm(x, normal(40), 1e-5), mx.fast.rms_norm(x, normal(40), 1e-5))
    assert_close(ops.swiglu(x, x[::-1]), nn.silu(x) * x[::-1])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_runs_on_the_kernel(bits):
    plain, tuned = tiny.model("qwen2"), tiny.model("qwen2")
    for network in (plain, tuned):
        nn.quantize(network, 32, bits)
    assert tune(tuned, Kernel()) > 0
    np.testing.assert_allclose(tiny.solo_logits(tuned, [1, 2, 3]), tiny.solo_logits(plain, [1, 2, 3]), atol=0.03)


def test_tuning_one_model_leaves_the_others_alone():
    other = tiny.model("mixtral")
    kinds = [type(module) for module in other.modules()]
    tune(tiny.model("mixtral"), Kernel())
    assert [type(module) for module in other.modules()] == kinds
