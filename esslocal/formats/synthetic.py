"""A small synthetic dataset, for trying the toolkit without a download."""

import colorsys
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from esslocal.box_ops import elementwise_box_intersection
from esslocal.boxes import Detections
from esslocal.formats.annotations.voc import format_xml
from esslocal.utils.files import write_atomically, write_bytes
from esslocal.utils.types import Array, Size

CLASS_NAMES = ("board", "dice", "target")
_IMAGE_SIZE = (256, 192)


def draw_dataset(directory: Path, images: int = 120, seed: int = 0) -> None:
    """Write `images` synthetic images in VOC2007 layout: two thirds `train`, the rest `val`."""
    split_lists = {"train": "", "val": ""}
    for index in range(images):
        rng, image_id = np.random.default_rng([seed, index]), f"{index:06d}"
        labels, boxes = _sample_objects(CLASS_NAMES[index % len(CLASS_NAMES)], rng)
        image_path = directory / "JPEGImages" / f"{image_id}.jpg"
        with write_atomically(image_path) as temporary_path:
            image = Image.fromarray(paint(_IMAGE_SIZE, labels, boxes, rng))
            image.save(temporary_path, "JPEG", quality=92)
        objects = Detections.of(labels, np.ones(len(labels)), boxes)
        annotation_path = directory / "Annotations" / f"{image_id}.xml"
        write_bytes(annotation_path, format_xml(image_path, _IMAGE_SIZE, objects))
        split_lists["train" if index < images * 2 // 3 else "val"] += f"{image_id}\n"
    for split, text in split_lists.items():
        write_bytes(directory / "ImageSets" / "Main" / f"{split}.txt", text.encode())


def _sample_objects(label: str, rng: np.random.Generator) -> tuple[list[str], Array]:
    """Sample a box of class `label`, and one of another class unless the two intersect."""
    sizes = rng.integers(64, 116, (2, 2))
    top_left = rng.integers(2, np.subtract(_IMAGE_SIZE, sizes) - 1)
    boxes = np.hstack([top_left, top_left + sizes])
    other_label = str(rng.choice([name for name in CLASS_NAMES if name != label]))
    if elementwise_box_intersection(boxes[0], boxes[1]):
        return [label], boxes[:1]
    return [label, other_label], boxes


def paint(size: Size, labels: Sequence[str], boxes: Array, rng: np.random.Generator) -> Array:
    """Render a cluttered background, and fill each box with the texture of its class.

    Parameters
    ----------
    size
        The image's (width, height).
    labels
        n class names. Any name is accepted, and determines a texture.
    boxes
        (n, 4) left, top, right and bottom, in pixels.

    Returns
    -------
    A uint8 RGB array of shape (height, width, 3).
    """
    background = rng.integers(95, 160, (6, 8, 1)) + rng.integers(-12, 13, (6, 8, 3))
    image = Image.fromarray(background.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 700):
        start = rng.uniform(0, size)
        endpoints = [*start.tolist(), *(start + rng.normal(0, 14, 2)).tolist()]
        colour = tuple((rng.integers(40, 215) + rng.integers(-30, 31, 3)).tolist())
        draw.line(endpoints, colour, width=int(rng.integers(2, 6)))

    # The widest objects are drawn first, so that they occlude no small ones.
    objects = zip(np.rint(boxes).astype(int).tolist(), labels, strict=True)
    by_width = sorted(objects, key=lambda pair: pair[0][0] - pair[0][2])
    for (left, top, right, bottom), label in by_width:
        if right > left and bottom > top:
            image.paste(_render_texture(label, right - left, bottom - top, rng), (left, top))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)), np.float32)
    noise = 3 * rng.standard_normal(pixels.shape, np.float32)
    return np.asarray(np.clip(pixels + noise, 0, 255), np.uint8)


def _render_texture(label: str, width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Render a periodic pattern in two shades of one hue. `label` determines pattern and hue."""
    texture_id = CLASS_NAMES.index(label) if label in CLASS_NAMES else zlib.crc32(label.encode())
    period = rng.uniform(15, 18) + texture_id // 7 % 3 * 4
    y, x = (np.indices((height, width)) / period + rng.random((2, 1, 1))) % 1 - 0.5
    radius = np.hypot(x, y)
    patterns = (
        x * y > 0,
        radius > 0.28,
        (radius < 0.2) | (radius > 0.42) & (radius < 0.5),
        np.minimum(abs(x), abs(y)) < 0.12,
        x > y,
        (abs(x) > 0.35) | (abs(y) > 0.15),
        abs(x) + abs(y) < 0.35,
    )
    hue = (texture_id * 0.382 + rng.normal(0, 0.01)) % 1
    shades = [colorsys.hls_to_rgb(hue, lightness, 0.8) for lightness in (0.18, 0.78)]
    palette = (np.array(shades) * 255).astype(np.uint8)
    return Image.fromarray(palette[patterns[texture_id % len(patterns)].astype(int)])
