import numpy as np

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.validation import validate_dataset
from esslocal.formats.synthetic import draw_dataset, paint


def test_synthetic_dataset_is_valid_and_deterministic(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        draw_dataset(tmp_path / name, 9, seed)
    report = validate_dataset(open_dataset(tmp_path / "a"))
    assert (report.problems, report.image_counts) == ([], {"train": 6, "val": 3})
    assert list(report.object_counts) == ["board", "dice", "target"]
    first, repeat, other_seed = (
        (tmp_path / name / "JPEGImages/000008.jpg").read_bytes() for name in "abc"
    )
    assert first == repeat != other_seed


def test_paint_accepts_any_class_and_out_of_bounds_boxes():
    boxes = np.array([[-5, 10, 40, 50], [70, 9, 70, 30]])
    image = paint((90, 60), ["motorbike", "cat"], boxes, np.random.default_rng(0))
    chroma = np.ptp(image, axis=2)
    assert image.shape == (60, 90, 3)
    assert chroma[10:50, :40].mean() > 2 * chroma[:, 45:].mean()
