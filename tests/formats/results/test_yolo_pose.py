"""YOLO pose results are scored by their confidences, and never by a keypoint's value."""

import numpy as np
import pytest

from esslocal.box_ops import box_iou
from esslocal.formats.results.yolo import read_yolo_results
from esslocal.utils.errors import InputError


def write_poses(path, keypoint_count, dimension, trailing_count):
    """Write 12 lines as Ultralytics does; return their corners and their confidences."""
    rng = np.random.default_rng(0)
    centres, sizes = rng.uniform(0.2, 0.8, (12, 2)), rng.uniform(0.1, 0.4, (12, 2))
    offsets = rng.uniform(-0.5, 0.5, (12, keypoint_count, 2))
    points = centres[:, None] + offsets * sizes[:, None]
    keypoints = np.dstack([points, rng.uniform(0, 1, (12, keypoint_count, dimension - 2))])
    trailing = np.column_stack([np.linspace(0.9, 0.3, 12), np.arange(1, 13)])
    columns = np.zeros(12), centres, sizes, keypoints.reshape(12, -1), trailing[:, :trailing_count]
    np.savetxt(path, np.column_stack(columns), "%g")
    return np.hstack([centres - sizes / 2, centres + sizes / 2]), trailing[:, 0]


def read_poses(path, gt_boxes):
    def compute_recall(detections):
        return (box_iou(detections.boxes, gt_boxes).max(axis=0) > 0.9).mean()

    return read_yolo_results([path], compute_recall).detections


@pytest.mark.parametrize("keypoint_count", [1, 2, 3, 4, 5, 17, 21])
@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("has_confidence", [False, True])
def test_the_last_value_is_a_score_only_if_it_follows_the_keypoints(
    tmp_path, caplog, keypoint_count, dimension, has_confidence
):
    boxes, scores = write_poses(tmp_path / "a.txt", keypoint_count, dimension, int(has_confidence))
    detections = read_poses(tmp_path / "a.txt", boxes)
    assert detections.boxes == pytest.approx(boxes, abs=1e-5)
    assert detections.scores == pytest.approx(scores if has_confidence else np.ones(12), abs=1e-5)
    assert ("no confidence" in caplog.text) != has_confidence


def test_poses_are_recognized_at_a_low_recall(tmp_path):
    boxes, _ = write_poses(tmp_path / "a.txt", 17, 3, 0)
    gt_boxes = np.vstack([boxes[:1], np.tile([0, 0, 0.01, 0.01], (9, 1))])
    assert read_poses(tmp_path / "a.txt", gt_boxes).scores.tolist() == [1] * 12


def test_a_track_id_is_rejected(tmp_path):
    boxes, _ = write_poses(tmp_path / "a.txt", 17, 3, 2)
    with pytest.raises(InputError, match=r"a\.txt: remove the track id"):
        read_poses(tmp_path / "a.txt", boxes)
