"""Packed matrices, against products in numpy's float64."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx import nn

from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.matrix import IntegerMatrix, PackedMatrix, Stored
from tests.conftest import needs_kernel
from tests.support.tiny import errors

pytestmark = needs_kernel

FLOATS = [mx.bfloat16, mx.float16, mx.float32]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(array):
    return np.array(array.astype(mx.float32), np.float64)


def in_8_bits(x, run):
    """Each run of inputs, rounded to 127 steps of its largest."""
    runs = x.reshape(len(x), -1, run)
    peaks = np.abs(runs).max(axis=-1, keepdims=True)
    return (np.rint(runs * (np.float32(127) / peaks).astype(np.float64)) * peaks / 127).reshape(x.shape)


def quantised(inputs, outputs, dtype, **scheme):
    """A layer, and its weights in float64."""
    mx.random.seed(0)
    layer = nn.Linear(inputs, outputs)
    layer.set_dtype(dtype)
    layer = layer.to_quantized(**scheme)
    if scheme.get("mode", "affine") == "affine":
        layer.scales[1, 0] = 0
        floats = [layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)]
    else:
        floats = [layer.scales]
    return layer, exact(mx.dequantize(layer.weight, *floats, **scheme))


def of_kind(kernel, kind):
    """70 outputs of 192 inputs."""
    if kind in FLOATS:
        return PackedMatrix(kernel, Stored(mx.array(normal(70, 192)).astype(kind)))
    source, bits = kind
    if source == "stored":
        return PackedMatrix(kernel, Stored.of(quantised(192, 70, mx.float16, bits=bits, group_size=64)[0]))
    return PackedMatrix(kernel, Stored(mx.array(normal(70, 192))), bits)


KINDS = [*FLOATS, ("stored", 4), ("stored", 8), ("ours", 4), ("ours", 8)]


@given(st.integers(1, 90), st.integers(1, 70), st.integers(1, 700), st.sampled_from(FLOATS))
def test_floats_are_multiplied_as_they_are_stored(kernel, rows, inputs, outputs, dtype):
    x, weight = normal(rows, inputs), mx.array(normal(outputs, inputs)).astype(dtype)
    matrix = PackedMatrix(kernel, Stored(weight))
    is_rounded = kernel.instructions == "avx512_bf16" and dtype == mx.bfloat16 and inputs % 2 == 0
    seen = exact(mx.array(x).astype(mx.bfloat16)) if is_rounded else x
    np.testing.assert_allclose(matrix.apply(x), seen @ exact(weight).T, atol=1e-4)
    assert np.array_equal(matrix.rows(np.arange(outputs)), exact(weight))


@pytest.mark.parametrize(("group", "dtype"), [(32, mx.float16), (64, mx.bfloat16), (128, mx.float32)])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoints_quantised_weights_stay_as_they_are_and_meet_inputs_of_8_bits(kernel, bits, group, dtype):
    layer, weight = quantised(3 * group, 96, dtype, bits=bits, group_size=group)
    matrix, x = PackedMatrix(kernel, Stored.of(layer)), normal(30, 3 * group)
    assert matrix.nbytes == layer.weight.nbytes + 2 * layer.scales.nbytes + 4 * 96
    seen = in_8_bits(x, 32 if bits == 8 else min(group, 64))
    np.testing.assert_allclose(matrix.apply(x), seen @ weight.T + exact(layer.bias), atol=2e-5)
    np.testing.assert_allclose(matrix.rows(np.arange(96)), weight, atol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("bits", "error"), [(8, 0.0065), (4, 0.095)])
@pytest.mark.parametrize("balance", [None, np.exp(normal(320) / 20)])
def test_quantising_loses_no_more_than_its_bits_must(kernel, dtype, bits, error, balance):
    """For normal weights, the best even grid with one scale for all is 0.107 off at 4 bits, and 0.009 at 8."""
    weight, x = mx.array(normal(75, 320)).astype(dtype), normal(30, 320)
    matrix = PackedMatrix(kernel, Stored(weight), bits, balance)
    held = matrix.rows(np.arange(75))
    assert errors(held.ravel(), exact(weight).ravel()) < error
    assert errors(matrix.apply(x), x @ held.T.astype(np.float64)).max() < 0.01
    assert matrix.nbytes == matrix.panels * matrix.panel * 320 * (bits + 0.25) / 8


def test_one_huge_input_doesnt_wipe_out_its_neighbours(kernel):
    weight, x = normal(64, 64), normal(9, 64)
    weight[:, 5], x[:, 5] = 0, 200
    matrix = PackedMatrix(kernel, Stored(mx.array(weight)), 8)
    expected = x @ matrix.rows(np.arange(64)).T.astype(np.float64)
    assert errors(matrix.apply(x), expected).max() < errors(in_8_bits(x, 32) @ weight.T, x @ weight.T).min() / 2


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_quantise_to_zeros(kernel, bits):
    weight = normal(64, 128)
    weight[3] = weight[:, :64] = 0
    matrix, x = PackedMatrix(kernel, Stored(mx.array(weight)), bits), normal(2, 128)
    x[1] = 0
    y = matrix.apply(x)
    assert abs(y[0, 3]) < 1e-20 and not y[1].any() and np.isfinite(y).all()  # noqa: PT018


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_input_that_is_no_number_spoils_its_own_row_and_no_other(kernel, kind, poison):
    matrix, x = of_kind(kernel, kind), normal(3, 192)
    x[1, 77] = poison
    assert np.isfinite(matrix.apply(x)).sum(axis=1).tolist() == [70, 0, 70]


@pytest.mark.parametrize("scheme", [{"bits": 3}, {"bits": 6}, {"bits": 4, "mode": "mxfp4"}])
def test_other_quantisations_are_widened(scheme):
    layer, weight = quantised(64, 96, mx.bfloat16, group_size=32, **scheme)
    np.testing.assert_allclose(PackedMatrix(Kernel(), Stored.of(layer)).rows(np.arange(96)), weight, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_row_is_the_same_to_the_bit_in_any_batch(kernel, kind):
    matrix, x = of_kind(kernel, kind), normal(200, 192)
    alone = np.stack([matrix.apply(row) for row in x])
    for rows in [*range(1, 27), 200]:
        assert np.array_equal(matrix.apply(x[:rows]), alone[:rows])


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_each_row_gets_from_its_expert_what_that_expert_gives_alone(kernel, bits):
    weight, bias, x = mx.array(normal(6, 70, 64)), mx.array(normal(6, 70)), normal(50, 1, 64)
    chosen = np.random.default_rng(0).choice([0, 2, 3, 5], (50, 3))
    alone = [PackedMatrix(kernel, Stored(weight[expert], bias[expert]), bits).apply(x[:, 0]) for expert in range(6)]
    together = PackedMatrix(kernel, Stored(weight, bias), bits).apply_experts(x, chosen)
    assert np.array_equal(together, np.array(alone)[chosen, np.arange(50)[:, None]])


@pytest.mark.parametrize("stray", [-1, 8])
def test_an_id_outside_the_matrix_never_reaches_the_c_code(stray):
    matrix, ids = PackedMatrix(Kernel(), Stored(mx.ones((8, 8)))), np.array([0, stray])
    with pytest.raises(ValueError, match=f"id {stray} is outside"):
        matrix.rows(ids)
    with pytest.raises(ValueError, match=f"id {stray} is outside"):
        matrix.apply(np.zeros(8, np.float32), ids)
    with pytest.raises(ValueError, match="8 experts was asked for"):
        PackedMatrix(Kernel(), Stored(mx.ones((8, 8, 8)))).apply_experts(np.zeros((2, 8), np.float32), ids)


def test_scales_that_disagree_with_their_weights_are_refused():
    layer, _ = quantised(64, 8, mx.float16, bits=4, group_size=32)
    layer.group_size = 64
    with pytest.raises(ValueError, match="can't have"):
        PackedMatrix(Kernel(), Stored.of(layer))


def test_input_of_the_wrong_width_never_reaches_the_c_code():
    with pytest.raises(ValueError, match="8 inputs was given 4"):
        PackedMatrix(Kernel(), Stored(mx.ones((8, 8)))).apply(np.zeros((2, 4), np.float32))
    with pytest.raises(ValueError, match="8 inputs can't be quantised"):
        PackedMatrix(Kernel(), Stored(mx.ones((8, 8))), 4)


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(70, 192, 200), (1, 2, 1), (33, 1176, 13)])
def test_16_bit_integers_keep_a_product_to_a_few_parts_in_10_000(kernel, outputs, inputs, rows):
    weight, bias, x = (
        normal(outputs, inputs) * np.logspace(-4, 2, outputs)[:, None],
        normal(outputs),
        normal(rows, inputs),
    )
    weight[:, 1] *= 30
    x[:, 0] *= 100
    matrix = IntegerMatrix(kernel, Stored(mx.array(weight, mx.float32), mx.array(bias)))
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    assert (np.abs(matrix.apply(x) - x.astype(float) @ weight.T - bias) < 1e-4 * lengths + 1e-5).all()
    assert errors(matrix.rows(np.arange(outputs)), weight).max() < 3e-4


def test_16_bit_integers_neither_overflow_nor_hide_a_nan(kernel):
    weight = np.array([[1] * 128, [-1] * 128, [1] + [0] * 127, [0] * 128], np.float32)
    x = np.concatenate([weight, np.full((1, 128), np.nan, np.float32)])
    y = IntegerMatrix(kernel, Stored(mx.array(weight), mx.ones(4))).apply(x)
    np.testing.assert_allclose(y, x @ weight.T + 1, rtol=2e-4, atol=2e-4)
