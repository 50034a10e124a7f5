import numpy as np
import pytest

from esslocal.boxes import Detections
from esslocal.formats.annotations.class_names import create_image_level
from esslocal.scoring.classification import (
    compute_roc_auc,
    evaluate_classification,
    score_classification,
)
from tests.commands import parse_metrics, run_cli
from tests.scoring.factories import make_annotation

UNIT_BOX = [0, 0, 1, 1]


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_the_fraction_of_strictly_ordered_pairs(seed):
    positives, negatives = np.random.default_rng(seed).integers(0, 6, (2, 20)).astype(float)
    expected = np.mean([positive > negative for positive in positives for negative in negatives])
    assert compute_roc_auc(positives, negatives) == pytest.approx(expected)


def test_images_score_by_their_top_detection_and_difficult_ones_are_ignored():
    annotations = [
        make_annotation("a", ("cat", UNIT_BOX)),
        make_annotation("b", ("cat", UNIT_BOX)),
        make_annotation("c", ("cat", UNIT_BOX, "difficult")),
        make_annotation("d", ("dog", UNIT_BOX)),
        make_annotation("e", ("dog", UNIT_BOX)),
    ]
    detections = Detections.of("cat", [0.1, 0.9, 1.0, 0.5], [UNIT_BOX] * 4, ["a", "a", "c", "d"])
    # Image a outranks d and e. Image b has no detection, so it loses to d and ties with e.
    expected = {"cat": 0.5, "dog": 0.0, "emu": None}
    assert evaluate_classification(detections, annotations, [*expected]) == expected


def test_image_level_ap_and_accuracy_count_ties_as_errors():
    labels = {"a": "cat", "b": "cat", "c": "dog", "d": "dog"}
    annotations = [create_image_level(id, None, [label], []) for id, label in labels.items()]
    detections = Detections.of(
        ["cat"] * 3 + ["dog"] * 2, [0.9, 0.5, 0.5, 0.5, 0.1], [UNIT_BOX] * 5, [*"abccd"]
    )
    evaluation = score_classification(detections, annotations, ["cat", "dog"])
    assert evaluation.classes["cat"] == pytest.approx((2, (1 + 2 / 3) / 2, 3 / 4))
    assert evaluation.accuracy == 3 / 4
    assert score_classification(detections, annotations, ["cat"]).accuracy is None


def test_written_files_have_every_image_and_give_the_same_auc(drawn, work):
    task = "--task", "classification", "--json"
    metrics = parse_metrics(run_cli("evaluate", "--work", work, *task))
    assert metrics["mean"]["auc"] > 0.6
    image_ids = sorted((drawn / "ImageSets/Main/val.txt").read_text().split())
    for label in metrics["classes"]:
        lines = (work / f"results/comp1_cls_val_{label}.txt").read_text().splitlines()
        assert [line.split()[0] for line in lines] == image_ids
    standalone = "evaluate", "--dataset", drawn, "--results", work / "results", *task
    for path in [*work.glob("results/comp3*")]:
        path.unlink()
        assert parse_metrics(run_cli(*standalone)) == metrics
    run_cli("run", "--work", work, "--jobs", 1)
    assert not [*work.glob("results/comp1*")]
