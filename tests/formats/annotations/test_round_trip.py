"""The same boxes, written in every label format, are read back unchanged."""

import numpy as np
import pytest

from esslocal.datasets.dataset import open_dataset
from tests.formats.label_writers import LABEL_FORMATS, write_labels
from tests.formats.samples import CLASS_NAMES, IMAGE_SIZE, summarize_annotations, write_image

STEMS = ["001", "my photo.v2", "pièce (3)", "a&b, 50%", "7"]


def draw_objects(rng, min_count):
    """Return random (label, box) objects, often one pixel wide or on the image's border."""
    objects = []
    for _ in range(rng.integers(min_count, 5)):
        (left, right), (top, bottom) = (
            sorted(rng.choice([0, 1, side, *rng.choice(range(2, side), 4, False)], 2, False))
            for side in IMAGE_SIZE
        )
        objects.append((str(rng.choice(CLASS_NAMES)), tuple(map(int, (left, top, right, bottom)))))
    return objects


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
def test_every_format_returns_the_boxes_written(tmp_path, format_name):
    rng = np.random.default_rng(0)
    for stem in STEMS:
        write_image(tmp_path / f"images/{stem}.png")
    for _ in range(20):
        expected = {stem: draw_objects(rng, index % 2) for index, stem in enumerate(STEMS)}
        write_labels(tmp_path, format_name, {f"{stem}.png": expected[stem] for stem in STEMS})
        dataset = open_dataset(tmp_path, empty_images="background")
        assert summarize_annotations(dataset.read("all")) == expected
