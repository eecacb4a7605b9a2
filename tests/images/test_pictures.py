"""Pictures as people save them give what a viewer shows, and bad files are refused by their headers."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.images import sources
from maskloop.images.pictures import Picture
from tests.support.drawings import encoded, noise, saved, shapes

DRAWN = shapes(5, (96, 64))
FINE = {"quality": 100, "subsampling": 0}


def shown(source):
    picture = Picture.open(sources.read(source, "it"), "it")
    image = picture.pixels()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image).astype(int)


def distance(ours, image):
    return np.abs(ours - np.asarray(image.convert("RGB"))).mean()


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phones_rotation_is_undone(kind, orientation):
    stored = noise(1, (6, 4)).resize((96, 64))
    (exif := stored.getexif())[ExifTags.Base.Orientation] = orientation
    data = saved(stored, kind, exif=exif.tobytes())
    for source in (data, Image.open(io.BytesIO(data))):
        assert distance(shown(source), ImageOps.exif_transpose(stored)) < 6


def test_a_picture_that_is_upright_already_is_not_turned_again():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(DRAWN, "JPEG", exif=exif))))
    assert distance(shown(upright), upright) == 0


def test_damaged_exif_data_is_ignored():
    assert distance(shown(saved(DRAWN, exif=b"Exif\0\0nonsense")), DRAWN) == 0


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("RGBA", "TIFF"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")]
)
def test_what_is_transparent_is_white(mode, kind):
    """Black ink on nothing is all black to a reader that drops the alpha."""
    ink = Image.new("RGBA", (8, 8), (0, 0, 1, 0))
    ink.paste((0, 0, 0, 255), (0, 0, 4, 8))
    pixels = shown(saved(ink.quantize() if mode == "P" else ink.convert(mode), kind))
    assert (pixels[:, :4].max(), pixels[:, 4:].min()) == (0, 255)


def test_half_transparent_ink_is_grey():
    assert shown(Image.new("RGBA", (2, 2), (0, 0, 0, 128)))[0, 0].tolist() == [127] * 3


@pytest.mark.parametrize(("mode", "key"), [("RGB", (1, 2, 3)), ("L", 3), ("I;16", 3)])
def test_a_colour_that_stands_for_transparency_is_white(mode, key):
    assert shown(saved(Image.new(mode, (2, 2), key), transparency=key)).min() == 255


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        ("<u2", 65_535, "PNG"),
        ("<u2", 65_535, "TIFF"),
        (">u2", 65_535, "TIFF"),
        ("i4", 65_535, "TIFF"),
        ("f4", 1, "TIFF"),
    ],
)
def test_deep_greys_keep_their_shades(dtype, white, kind):
    grey = DRAWN.convert("L")
    assert distance(shown(saved(Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype)), kind)), grey) < 0.5


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("P", "BMP"), ("YCbCr", "JPEG")]
)
def test_other_colour_models_give_the_same_colours(mode, kind):
    stored = DRAWN.quantize() if mode == "P" else DRAWN.convert(mode)
    assert distance(shown(saved(stored, kind, **FINE if kind == "JPEG" else {})), DRAWN) < 1


def test_a_colour_profile_is_applied_unless_it_is_broken():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    red = Image.new("RGB", (2, 2), "red")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert distance(shown(saved(red, icc_profile=renamed)), Image.new("RGB", (2, 2), "blue")) < 2
    assert distance(shown(saved(red, icc_profile=b"broken")), red) == 0


def test_an_animation_gives_its_first_frame_and_pages_are_refused():
    more = {"save_all": True, "append_images": [shapes(6, DRAWN.size)]}
    assert distance(shown(saved(DRAWN, "GIF", **more)), DRAWN) == 0
    with pytest.raises(ArgumentError, match="several pages"):
        shown(saved(DRAWN, "TIFF", **more))


def test_every_way_to_give_a_picture_gives_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / "named wrongly é.jpg").write_bytes(data := saved(image := noise(2)))
    text = encoded(image)
    wrapped = "\r\n".join(text[i : i + 76] for i in range(0, len(text), 76))
    urls = [
        f"data:image/jpeg;base64,{t}" for t in (text, wrapped, text.rstrip("=").replace("+", "-").replace("/", "_"))
    ]
    for source in (
        file,
        str(file),
        f"~/{file.name}",
        bytearray(data),
        memoryview(data),
        *urls,
        sources.as_data_url(image, ""),
    ):
        assert distance(shown(source), image) == 0


def test_a_jpeg_may_have_a_video_behind_it():
    assert distance(shown(saved(DRAWN, "JPEG", **FINE) + b"ftypmp42\xff\xda\0\0"), DRAWN) < 1


def png_of_size(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *((data, "not an image") for data in (b"", b"%PDF-1.7", b"<svg/>", saved(DRAWN, "EPS"))),
        *(
            (saved(noise(1, (99, 99)), kind)[:-500], "truncated")
            for kind in ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
        ),
        *((png_of_size(side, side), "64,000,000") for side in (8001, 10_000, 100_000)),
        (png_of_size(1, 201), "200 times"),
        (Image.new("RGB", (0, 0)), "0 by 0"),
        ("http://127.0.0.1:9/a.png", "none is ever fetched"),
        ("file:///a.png", "none is ever fetched"),
        ("missing.png", "No such file"),
        ("a\0.png", "can't be read"),
        (".", "not an ordinary file"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,a*c=", "not valid base64"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("no_decoding")
def test_a_bad_image_is_refused_before_it_is_decoded(source, cause):
    with pytest.raises(ArgumentError, match=f"^it .*{cause}"):
        Picture.open(sources.read(source, "it"), "it")


def test_a_file_past_the_limit_is_not_read_whole(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1024 * limits.IMAGE_BYTES)
    with pytest.raises(ArgumentError, match="limit of 64 MiB"):
        sources.read(tmp_path / "huge.png", "it")


def test_a_closed_image_is_named():
    with Image.open(io.BytesIO(saved(DRAWN))) as image:
        image.close()
    with pytest.raises(ArgumentError, match="closed"):
        shown(image)
