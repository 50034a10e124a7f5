import numpy as np
import pytest

from esslocal.boxes import Detections
from esslocal.scoring.label_issues import find_missing_annotations, find_wrong_annotations
from esslocal.scoring.ordinary import Ordinary
from tests.scoring.factories import make_annotation, make_random_dataset

A, B, C, D, E = ((x, 0, x + 10, 10) for x in range(0, 100, 20))
GROUND_TRUTH = [
    make_annotation("a", ("cat", A), ("cat", B), ("dog", C)),
    make_annotation("b", ("cat", A), ("cat", D)),
]
CAT_DETECTIONS = Detections.of(
    ["cat", "cat", "cat", "cat", "cat"], [0.8, 0.7, 0.9, 0.85, 0.2], [A, B, C, E, A], [*"aaabb"]
)


def test_metrics_at_a_threshold_have_exact_values():
    metrics = Ordinary(CAT_DETECTIONS, GROUND_TRUTH, ["cat", "dog", "emu"], 0.5)
    assert metrics.classes["cat"]._replace(coco_ap=0) == pytest.approx(
        (4, 0.45, 0, 0.5, 0.5, 0.5, 1, 0)
    )
    assert metrics.classes["dog"] == (1, 0, 0, 0, 0, 0, 0.5, -0.5)
    assert metrics.classes["emu"] == (0, *[None] * 7)
    assert (metrics.mean.objects, metrics.mean.f1) == (5, 0.25)
    assert metrics.confusion.tolist() == [[2, 0, 0, 2], [1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]
    assert metrics.best == pytest.approx((0.2, 1 / 3))
    assert Ordinary(CAT_DETECTIONS, GROUND_TRUTH, ["cat", "dog"]).threshold == 0.2


@pytest.mark.parametrize("seed", range(5))
def test_the_confusion_matrix_adds_up_to_precision_and_recall(seed):
    annotations, detections = make_random_dataset(seed)
    metrics = Ordinary(detections, annotations, ["cat", "dog"], 4)
    counts, rows = metrics.confusion, [*metrics.classes.values()]
    assert counts.min() == 0
    assert counts[:2].sum(axis=1).tolist() == [row.objects for row in rows]
    np.testing.assert_allclose(
        (counts.diagonal() / counts.sum(0))[:2], [row.precision for row in rows]
    )
    np.testing.assert_allclose(
        (counts.diagonal() / counts.sum(1))[:2], [row.recall for row in rows]
    )


def test_missing_and_wrong_annotations_are_found():
    metrics = Ordinary(CAT_DETECTIONS, GROUND_TRUTH, ["cat", "dog"], 0.5)
    assert [
        (issue.image_index, tuple(issue.box)) for issue in find_missing_annotations(metrics)
    ] == [(1, E)]
    wrong_annotations = [
        (issue.image_index, issue.label, tuple(issue.box), issue.predicted_label)
        for issue in find_wrong_annotations(metrics)
    ]
    assert wrong_annotations == [(0, "dog", C, "cat"), (1, "cat", D, "")]


def test_a_class_with_few_objects_gets_a_warning():
    annotations = [
        make_annotation(str(index), ("cat", A), *[("dog", B)] * (index < 3)) for index in range(30)
    ]
    notes = Ordinary(Detections.concatenate([]), annotations, ["cat", "dog"]).notes
    assert notes == ["too few test objects to trust, under 20: dog (3)"]
