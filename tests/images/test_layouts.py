"""Pictures are cut as the families' own processors cut them."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from maskloop.images.layouts import SquareTiles, WholePicture
from tests.support import seeing
from tests.support.drawings import noise

SIZES = st.tuples(st.integers(2, 300), st.integers(2, 300))
PLAIN = {"do_rescale": False, "do_normalize": False}


def pixels_of(layout, image):
    tiles = layout.cut(image, range(layout.count))
    return np.array([np.frombuffer(tile.pixels, np.uint8).reshape(*tile.size[::-1], 3) for tile in tiles])


@given(SIZES, st.sampled_from([32, 64, 100, 128]), st.booleans())
@example((128, 32), 128, True)
@example((33, 128), 128, True)
def test_squares_are_those_of_transformers(size, longest, splits):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    settings = seeing.TILES | PLAIN | {"size": {"longest_edge": longest}, "do_image_splitting": splits}
    theirs = Idefics3ImageProcessorPil(**settings)([[image := noise(1, size)]], return_row_col_info=True)
    layout = SquareTiles.read(settings, 4, 2).layout(size, math.inf)
    np.testing.assert_array_equal(pixels_of(layout, image), np.moveaxis(theirs["pixel_values"][0], 1, -1))
    write = seeing.mlx_vlm("models.idefics3.processing_idefics3").get_image_prompt_string
    marks = "<fake_token_around_image>", "<image>", "<global-img>"
    assert layout.text == write(theirs["rows"][0][0], theirs["cols"][0][0], 16, *marks)


@given(SIZES)
def test_a_whole_picture_has_the_size_that_transformers_gives_it(size):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    layout = WholePicture.read(seeing.WHOLE, 4, 2).layout(size, math.inf)
    assert layout.tile[::-1] == smart_resize(*size[::-1], 8, 256, 16_384)


@pytest.mark.parametrize(
    ("size", "most", "count"),
    [((4032, 3024), math.inf, 13), ((4032, 3024), 1024**2, 5), ((600, 1800), 1024**2, 4), ((4032, 3024), 512**2, 1)],
)
def test_a_limit_on_pixels_leaves_a_long_picture_more_of_its_length(size, most, count):
    settings = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    assert SquareTiles.read(settings, 16, 4).layout(size, most).count == count
