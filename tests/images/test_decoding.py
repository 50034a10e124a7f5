import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from esslocal.images.decoding import (
    decode_array,
    find_images,
    fit_decoding,
    read_image,
    read_image_size,
    verify_image,
)
from esslocal.images.stacks import read_stack_frames
from esslocal.images.value_range import FORMAT_1_DECODING, Decoding
from esslocal.utils.errors import InputError
from tests.formats.samples import write_file, write_image

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
GREY_IMAGE = RGB_IMAGE[..., 0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("größe 1.png", Image.fromarray(RGB_IMAGE), RGB_IMAGE),
        ("alpha.png", Image.fromarray(np.dstack([RGB_IMAGE, GREY_IMAGE | 255])), RGB_IMAGE),
        ("cmyk.tif", Image.fromarray(RGB_IMAGE).convert("CMYK"), RGB_IMAGE),
        ("palette.png", Image.fromarray(GREY_IMAGE).convert("P"), np.dstack([GREY_IMAGE] * 3)),
        ("16 bit.png", Image.fromarray(GREY_IMAGE * np.uint16(257)), np.dstack([GREY_IMAGE] * 3)),
        ("float.tif", Image.fromarray(GREY_IMAGE / np.float32(255)), np.dstack([GREY_IMAGE] * 3)),
        ("lossless.webp", Image.fromarray(RGB_IMAGE), RGB_IMAGE),
    ],
)
def test_every_file_type_decodes_to_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    pixels, size = read_image(tmp_path / name, max_side=500)
    assert (size, pixels.dtype) == ((50, 30), np.uint8)
    np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize(
    "array",
    [
        RGB_IMAGE,
        RGB_IMAGE / 255,
        RGB_IMAGE.astype(float),
        RGB_IMAGE.astype(int),
        RGB_IMAGE * np.uint16(257),
        np.dstack([RGB_IMAGE, GREY_IMAGE | 255]),
    ],
)
def test_array_gives_the_same_pixels_as_its_file(tmp_path, array):
    Image.fromarray(RGB_IMAGE).save(tmp_path / "a.png")
    pixels, size = decode_array(array, 20)
    assert (pixels.shape, size) == ((12, 20, 3), (50, 30))
    np.testing.assert_array_equal(pixels, read_image(tmp_path / "a.png", max_side=20)[0])


@pytest.mark.parametrize(
    "array",
    [
        RGB_IMAGE[0, 0],
        RGB_IMAGE[:0],
        RGB_IMAGE.T,
        RGB_IMAGE * np.nan,
        RGB_IMAGE * 1j,
        RGB_IMAGE.astype(str),
    ],
)
def test_invalid_array_is_rejected(array):
    with pytest.raises(InputError):
        decode_array(array)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_labelled_size_determines_the_orientation(tmp_path, suffix):
    stored, exif = np.zeros((32, 64), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = np.rot90(stored, -1)
    for labelled_size, expected in ((None, upright), ((32, 64), upright), ((64, 32), stored)):
        pixels, size = read_image(path, labelled_size)
        assert size == read_image_size(path, labelled_size) == expected.shape[::-1]
        np.testing.assert_array_equal(pixels[..., 0] > 128, expected > 128)


@pytest.mark.filterwarnings("error")
def test_hundred_megapixel_jpeg_is_downscaled(tmp_path):
    image = Image.new("L", (12000, 8400))
    image.paste(255, (6000, 0, 12000, 4200))
    image.save(tmp_path / "a.jpg")
    pixels, size = read_image(tmp_path / "a.jpg", max_side=500)
    assert (pixels.shape, size) == ((350, 500, 3), (12000, 8400))
    np.testing.assert_array_equal(
        np.argwhere(pixels[..., 0] > 128)[[0, -1]], [[0, 250], [174, 499]]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [15_000, 60_000])
def test_decompression_bomb_is_rejected_from_its_header(tmp_path, side):
    content = write_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    write_file(
        tmp_path / "a.png",
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:],
    )
    with pytest.raises(InputError, match="210 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("length", [0, 20, 2000])
def test_truncated_file_reports_its_name(tmp_path, name, length):
    path = write_file(tmp_path / name, write_image(tmp_path / name).read_bytes()[:length])
    for read_file in (read_image, verify_image):
        with pytest.raises(InputError, match=name):
            read_file(path)


def test_find_images_is_recursive_and_deduplicates(tmp_path):
    paths = [
        write_file(tmp_path / name, "") for name in ("a.JPG", "b/c.tif", "b/.d.png", "b/e.txt")
    ]
    assert find_images([tmp_path, paths[0]]) == paths[:2]
    with pytest.raises(InputError, match="gone"):
        find_images([tmp_path / "gone"])


GRADIENT_IMAGE = np.add.outer(np.arange(30) * 3, np.arange(50) * 3).astype(np.uint8)


@pytest.mark.parametrize(
    "values",
    [
        (7700 + GRADIENT_IMAGE * 0.8).astype(np.uint16),
        GRADIENT_IMAGE * np.uint16(16),
        GRADIENT_IMAGE.astype(np.uint16),
        (20 + GRADIENT_IMAGE / 12).astype(np.float32),
        20 + GRADIENT_IMAGE / 12,
        (GRADIENT_IMAGE * 8.0 - 1000).astype(np.int32),
        (GRADIENT_IMAGE * 8.0 - 1000).astype(np.int16),
        np.dstack([GRADIENT_IMAGE * np.uint16(16)] * 3),
        np.dstack([GRADIENT_IMAGE / np.float32(1000)] * 3),
    ],
    ids=lambda values: f"{values.dtype}-{values.ndim}-{values.max():.0f}",
)
def test_fitted_range_keeps_the_contrast_of_any_dtype(tmp_path, values):
    cv2.imwrite(path := tmp_path / "a.tif", values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    decoding = fit_decoding([path, write_file(tmp_path / "b.tif", "")])
    assert decoding == fit_decoding([values])
    pixels, size = read_image(path, decoding=decoding)
    assert size == read_image_size(path) == verify_image(path) == (50, 30)
    assert np.ptp(pixels) > 190
    assert np.corrcoef(pixels[..., 0].ravel(), GRADIENT_IMAGE.ravel())[0, 1] > 0.999
    np.testing.assert_array_equal(pixels, decode_array(values, decoding=decoding)[0])


def test_fitted_range_is_shared_and_ignores_outliers():
    temperatures = (20 + GRADIENT_IMAGE / 24).astype(np.float32)
    temperatures[0, :3] = np.nan, -9999, 1e6
    decoding = fit_decoding([temperatures, 30 + GRADIENT_IMAGE / 24])
    assert decoding.range == (20, 40)
    assert decode_array(temperatures, decoding=decoding)[0][1:].max() == 124
    assert np.ptp(decode_array(temperatures[1:] + 100, decoding=decoding)[0]) == 255, "never blank"


def test_format_1_scales_by_dtype_and_uint8_fits_no_range(tmp_path):
    thermal = (7700 + GRADIENT_IMAGE * 0.8).astype(np.uint16)
    np.testing.assert_array_equal(
        decode_array(thermal, decoding=FORMAT_1_DECODING)[0][..., 0], thermal >> 8
    )
    np.testing.assert_array_equal(
        decode_array(np.dstack([RGB_IMAGE, GREY_IMAGE]), decoding=FORMAT_1_DECODING)[0], RGB_IMAGE
    )
    assert fit_decoding([RGB_IMAGE, write_image(tmp_path / "a.png")]) == Decoding()


@pytest.mark.parametrize(
    ("foreground", "expected"), [(0, 255 - GRADIENT_IMAGE), (255, GRADIENT_IMAGE)]
)
def test_transparent_background_contrasts_with_the_foreground(tmp_path, foreground, expected):
    drawing = np.dstack([np.full_like(RGB_IMAGE, foreground), GRADIENT_IMAGE])
    Image.fromarray(drawing).save(tmp_path / "a.png")
    for pixels, _ in (read_image(tmp_path / "a.png"), decode_array(drawing)):
        np.testing.assert_array_equal(pixels[..., 1], expected)


@pytest.mark.parametrize("values", [GRADIENT_IMAGE, GRADIENT_IMAGE * np.uint16(257)])
def test_exif_mode_stored_ignores_the_orientation(tmp_path, values):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(values).save(path := tmp_path / "a.png", exif=exif)
    for exif_mode, expected in (("auto", GRADIENT_IMAGE[::-1, ::-1]), ("stored", GRADIENT_IMAGE)):
        pixels, _ = read_image(path, (50, 30), decoding=Decoding(exif=exif_mode))
        np.testing.assert_array_equal(pixels[..., 0], expected)


def test_avif_is_read(tmp_path):
    Image.fromarray(GRADIENT_IMAGE).save(tmp_path / "a.avif")
    np.testing.assert_allclose(
        read_image(*find_images([tmp_path]))[0][..., 0], GRADIENT_IMAGE, atol=5
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_pillow_pixel_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, name):
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 4 // 3
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(write_image(tmp_path / name))[1] == (97, 61)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_heic_is_read_upright_or_names_its_extra(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif", reason="needs the heif extra")
    exif = Image.Exif()
    exif[0x0112] = 6
    heif_file = pillow_heif.from_pillow(Image.fromarray(GRADIENT_IMAGE).convert("RGB"))
    heif_file.save(path := tmp_path / "a.HEIC", quality=90, exif=exif.tobytes())
    pixels, size = read_image(*find_images([tmp_path]))
    assert size == verify_image(path) == (30, 50)
    np.testing.assert_allclose(pixels[..., 0], np.rot90(GRADIENT_IMAGE, -1), atol=6)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match="HEIC needs the heif extra"):
        read_image(path)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_16_bit_colour_png_keeps_its_low_bits(tmp_path, channel_count):
    values = np.dstack([RGB_IMAGE + np.uint16(3000), GREY_IMAGE * np.uint16(257)])
    cv2.imwrite(path := tmp_path / "a.png", values[..., [2, 1, 0, 3][:channel_count]])
    expected = decode_array(values[..., :channel_count])[0]
    np.testing.assert_array_equal(read_image(path)[0], expected)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animation_gives_timed_frames(tmp_path, suffix):
    images = [Image.new("RGB", (8, 8), (level,) * 3) for level in (0, 100, 200)]
    options = {"append_images": images[1:], "duration": [100, 200, 100], "lossless": True}
    images[0].save(path := tmp_path / f"a.{suffix}", save_all=True, **options)
    frames = read_stack_frames(path, 1, Decoding())
    assert [(frame.time, frame.rgb.max()) for frame in frames] == [(0, 0), (0.1, 100), (0.3, 200)]
