import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import IMAGE_SIZE, make_coco_dataset, write_file

MASK_SHAPE = IMAGE_SIZE[::-1]


def read_boxes(root, segmentations):
    content = make_coco_dataset(["003"])
    content["annotations"] = [
        {"image_id": 10, "category_id": 3, "segmentation": segmentation}
        for segmentation in segmentations
    ]
    path = write_file(root / "masks.json", json.dumps(content))
    return open_dataset(path).read("all")[0].boxes.tolist()


@pytest.mark.parametrize("is_compressed", [False, True])
def test_rle_extent_equals_that_of_the_mask(tmp_path, is_compressed):
    rng = np.random.default_rng(0)
    segmentations, expected = [], []
    for index in range(40):
        (top, bottom), (left, right) = (np.sort(rng.integers(0, side, 2)) for side in MASK_SHAPE)
        mask = np.zeros(MASK_SHAPE, np.uint8, order="F")
        rows = slice(None) if index % 4 == 0 else slice(top, bottom + 1)
        mask[rows, left : right + 1] = rng.random(mask[rows, left : right + 1].shape) < 0.95
        mask[top, left] = 1
        changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
        counts = np.diff([0, *changes, mask.size]).tolist()
        if is_compressed:
            counts = coco_mask.encode(mask)["counts"].decode()
        segmentations.append({"size": MASK_SHAPE, "counts": counts})
        ys, xs = mask.nonzero()
        expected.append([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
    assert read_boxes(tmp_path, segmentations) == expected


def test_flat_polygons_and_lists_of_masks_have_boxes_and_empty_masks_do_not(tmp_path):
    masks = [{"size": MASK_SHAPE, "counts": counts} for counts in ([1, 2], [65, 1], [61 * 97])]
    segmentations = [[1, 2, 9, 3, 4, 8], masks, masks[2], []]
    assert read_boxes(tmp_path, segmentations) == [[1, 2, 9, 8], [0, 1, 2, 5]]


@pytest.mark.parametrize(
    ("size", "counts", "message"),
    [
        (IMAGE_SIZE, [1, 2], "size is"),
        (MASK_SHAPE, [1, 9999], "not run lengths"),
        (MASK_SHAPE, "b'12'", "invalid character"),
        (MASK_SHAPE, "1a", "truncated"),
    ],
)
def test_invalid_rle_is_rejected(tmp_path, size, counts, message):
    with pytest.raises(InputError, match=rf"annotations\[0\].segmentation: .*{message}"):
        read_boxes(tmp_path, [{"size": size, "counts": counts}])
