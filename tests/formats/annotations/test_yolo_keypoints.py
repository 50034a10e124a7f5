"""YOLO rows that are longer than a box, in a dataset with no `kpt_shape`."""

import numpy as np
import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import IMAGE_SIZE, write_file, write_image


def read_normalized_boxes(root, rows):
    write_image(root / "a.png")
    write_file(root / "classes.txt", "cat")
    write_file(root / "a.txt", "".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
    return open_dataset(root).read("all")[0].boxes / (IMAGE_SIZE * 2)


@pytest.mark.parametrize("keypoint_count", [1, 2, 4, 17])
@pytest.mark.parametrize("visibility", [[], [2], [1], [0.93]])
def test_pose_rows_give_their_box(tmp_path, keypoint_count, visibility):
    rng = np.random.default_rng(0)
    centres, sizes = rng.uniform(0.2, 0.8, (20, 2)), rng.uniform(0.1, 0.4, (20, 2))
    rows = [[*centre, *size] for centre, size in zip(centres, sizes, strict=True)]
    for _ in range(keypoint_count):
        points = centres + sizes * rng.uniform(-0.5, 0.5, (20, 2))
        rows = [[*row, *point, *visibility] for row, point in zip(rows, points, strict=True)]
    expected = np.hstack([centres - sizes / 2, centres + sizes / 2])
    assert read_normalized_boxes(tmp_path, rows) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("vertex_count", "max_offset"), [(3, 0.3), (4, 0), (5, 0), (12, 0.3)])
def test_polygons_give_their_bounding_box(tmp_path, vertex_count, max_offset):
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 6, (20, 1))
    radii = rng.uniform(0.1 - max_offset / 5, 0.1, (20, vertex_count, 1))
    vertices = radii * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    vertices += 0.5 + rng.uniform(-max_offset, max_offset, (20, 1, 2))
    boxes = read_normalized_boxes(tmp_path, vertices.reshape(20, -1))
    assert boxes == pytest.approx(np.hstack([vertices.min(1), vertices.max(1)]), abs=1e-3)


def test_rows_that_fit_both_need_a_data_yaml(tmp_path):
    rows = [[0.5, 0.5, 0.6, 0.6, 0.3, 0.4, 0.7, 0.4, 0.5, 0.7]]
    with pytest.raises(InputError, match=r"a\.txt, line 1.*kpt_shape"):
        read_normalized_boxes(tmp_path, rows)
    for setting, expected in (
        ("", (0.3, 0.4, 0.7, 0.7)),
        ("kpt_shape: [3, 2]", (0.2, 0.2, 0.8, 0.8)),
    ):
        write_file(tmp_path / "data.yaml", f"names: [cat]\n{setting}")
        assert read_normalized_boxes(tmp_path, rows)[0] == pytest.approx(expected, abs=1e-3)
