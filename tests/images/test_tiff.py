"""The same pixels in any TIFF layout decode to the same image."""

import msgspec
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from esslocal.images.bands import warn_unused_bands
from esslocal.images.decoding import (
    decode_array,
    fit_decoding,
    read_image,
    read_image_size,
    verify_image,
)
from esslocal.images.stacks import is_stack, read_stack_frames
from esslocal.images.value_range import Decoding
from esslocal.utils.errors import InputError

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
GREY_IMAGE = RGB_IMAGE[..., :1]
FULL_SCALES = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}


def write_tiff(path, samples, photometric="minisblack", is_planar=False, **options):
    if samples.shape[2] == 1:
        samples = samples[..., 0]
    else:
        options["planarconfig"] = "separate" if is_planar else "contig"
        samples = np.moveaxis(samples, 2, 0) if is_planar else samples
    tifffile.imwrite(path, samples, photometric=photometric, metadata=None, **options)
    return path


@pytest.mark.parametrize("seed", range(120))
def test_random_layout_gives_the_same_pixels(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def choose_value(*values):
        return values[rng.integers(len(values))]

    photometric, band_count = choose_value(
        ("rgb", 3), ("minisblack", 1), ("minisblack", 3), ("miniswhite", 1), ("separated", 3)
    )
    expected = rng.integers(0, 256, (*rng.integers(17, 40, 2), band_count), np.uint8)
    samples = 255 - expected if photometric in ("miniswhite", "separated") else expected
    extra_samples = ["unspecified"] * (band_count - 1) * (photometric == "minisblack")
    if photometric == "separated":
        samples = np.dstack([samples, np.zeros_like(samples[..., 0])])
    elif meaning := choose_value(None, "assocalpha", "unassalpha", "unspecified"):
        is_band = meaning == "unspecified"
        if band_count == 3 or not is_band:
            samples = np.dstack([samples, samples[::-1, :, 0] | (0 if is_band else 255)])
            extra_samples.append(meaning)
    dtype, compression = choose_value(*FULL_SCALES), choose_value(None, "lzw", "zlib", "zstd")
    path = write_tiff(
        tmp_path / "a.tif",
        (samples * float(FULL_SCALES[dtype]) / 255).astype(dtype),
        photometric,
        is_planar=choose_value(False, True),
        extrasamples=extra_samples or None,
        compression=compression or choose_value(None, "packbits"),
        predictor=bool(compression) and choose_value(False, True),
        byteorder=choose_value("<", ">"),
        bigtiff=choose_value(False, True),
        **choose_value({}, {"rowsperstrip": 7}, {"tile": (16, 16)}),
    )
    for decoding in (Decoding(), fit_decoding([path])):
        pixels, size = read_image(path, decoding=decoding)
        assert size == read_image_size(path) == verify_image(path) == expected.shape[1::-1]
        np.testing.assert_array_equal(pixels, np.broadcast_to(expected, pixels.shape))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *[(mode, "raw") for mode in ("1", "P", "LA", "RGBA", "CMYK", "LAB")],
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "tiff_lzw"),
    ],
)
def test_8_bit_file_decodes_as_in_pillow(tmp_path, mode, compression):
    image = Image.fromarray(RGB_IMAGE).convert(mode)
    image.save(path := tmp_path / "a.tif", compression=compression)
    with Image.open(path) as expected:
        np.testing.assert_array_equal(read_image(path)[0], expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(tmp_path, orientation):
    tags = [(274, "H", 1, orientation)]
    path = write_tiff(tmp_path / "a.tif", RGB_IMAGE * np.uint16(257), "rgb", extratags=tags)
    (image := Image.fromarray(RGB_IMAGE)).getexif()[274] = orientation
    expected = ImageOps.exif_transpose(image)
    assert read_image_size(path) == expected.size
    np.testing.assert_array_equal(read_image(path)[0], expected)


def test_associated_alpha_is_not_applied_twice(tmp_path):
    alpha = RGB_IMAGE[::-1, :, :1]
    samples = np.dstack([RGB_IMAGE / 255 * alpha, alpha]) / 255
    path = write_tiff(tmp_path / "a.tif", samples, "rgb", extrasamples=["assocalpha"])
    expected = decode_array(np.dstack([RGB_IMAGE, alpha]))[0]
    np.testing.assert_array_equal(read_image(path)[0], expected)


def test_fitted_bands_skip_constant_ones_and_are_stored(tmp_path, caplog):
    warn_unused_bands.cache_clear()
    samples = np.dstack([GREY_IMAGE * 0, RGB_IMAGE, GREY_IMAGE])
    path = write_tiff(tmp_path / "a.tif", samples)
    decoding = msgspec.json.decode(msgspec.json.encode(fit_decoding([path])), type=Decoding)
    assert decoding.bands == (1, 2, 3)
    assert "5 bands are read from bands 2, 3, 4" in caplog.text
    np.testing.assert_array_equal(read_image(path, decoding=decoding)[0], RGB_IMAGE)
    np.testing.assert_array_equal(decode_array(samples, decoding=decoding)[0], RGB_IMAGE)
    with pytest.raises(InputError, match="has 3 bands, and the model reads band 4"):
        read_image(write_tiff(tmp_path / "b.tif", RGB_IMAGE), decoding=decoding)


def test_gdal_colour_interpretation_selects_the_bands(tmp_path):
    items = "".join(
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{colour}</Item>'
        for band, colour in enumerate(["Blue", "Green", "Red"])
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    samples = np.dstack([RGB_IMAGE[..., ::-1], GREY_IMAGE])
    path = write_tiff(tmp_path / "a.tif", samples, extratags=tags)
    np.testing.assert_array_equal(read_image(path, decoding=fit_decoding([path]))[0], RGB_IMAGE)


def test_released_decoding_keeps_its_pixels_and_its_cache_key(tmp_path):
    assert msgspec.json.encode(Decoding()) == b'{"range":null,"exif":"auto","version":2}'
    released = Decoding((0, 255), version=2)
    path = write_tiff(tmp_path / "a.tif", GREY_IMAGE.astype(np.uint16), "miniswhite")
    np.testing.assert_array_equal(read_image(path, decoding=released)[0][..., :1], GREY_IMAGE)
    path = write_tiff(tmp_path / "b.tif", RGB_IMAGE.astype(np.uint16))
    luma = Image.fromarray(RGB_IMAGE).convert("L").convert("RGB")
    np.testing.assert_allclose(read_image(path, decoding=released)[0], luma, atol=1)


def test_pages_are_frames_but_pyramid_levels_are_not(tmp_path, caplog):
    pages, path = [RGB_IMAGE, RGB_IMAGE[::-1], RGB_IMAGE[:20]], tmp_path / "a.tif"
    for index, page in enumerate(pages):
        write_tiff(path, page, "rgb", append=True)
        write_tiff(path, page[::2, ::2], "rgb", append=True, subfiletype=1)
        assert is_stack(path) == (index > 0)
    for frame, index in zip(read_stack_frames(path, 2, Decoding()), (0, 2), strict=True):
        assert frame.number == index
        np.testing.assert_array_equal(frame.rgb, pages[index])
    verify_image(path)
    assert "a.tif: only the first of 3 pages is read" in caplog.text


@pytest.mark.parametrize("length", [4, 8, 100, 2000])
def test_truncated_file_reports_its_name(tmp_path, length):
    path = write_tiff(tmp_path / "a.tif", RGB_IMAGE, "rgb")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"a\.tif: cannot be read"):
        read_image(path)


@pytest.mark.parametrize(
    ("samples", "tags", "decoding", "expected"),
    [
        (np.int16([25600, 7]), ("minisblack", [0]), Decoding((0, 255)), [100, 100, 100]),
        (np.uint16([2560, 5120, 0, 13056]), ("rgb", [1]), Decoding(version=1), [50, 100, 0]),
    ],
)
def test_earlier_models_read_the_high_bytes(tmp_path, samples, tags, decoding, expected):
    path = tmp_path / "image.tif"
    values = np.tile(samples, (8, 8, 1))
    tifffile.imwrite(path, values, photometric=tags[0], extrasamples=tags[1])
    assert read_image(path, None, None, decoding)[0][0, 0].tolist() == expected
