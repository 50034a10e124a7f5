import json
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.scoring import curves
from esslocal.scoring.evaluate import evaluate, get_default_protocol, match
from esslocal.scoring.ordinary import Ordinary
from esslocal.utils.errors import InputError
from tests.scoring.factories import make_annotation, make_random_dataset, make_ranked_detections

GT_BOX = (0, 0, 10, 10)
DISJOINT_BOX = (50, 50, 60, 60)


@pytest.mark.parametrize("name", ["voc2006", "voc2007-mini"])
def test_metrics_equal_the_official_kits(shared, tmp_path, monkeypatch, name):
    # Octave gave the expected values. Its 0:0.1:1 differs from MATLAB's at 0.6 and 0.7.
    for protocol in ("voc2006", "voc2007"):
        monkeypatch.setitem(curves._RECALL_LEVELS_BY_PROTOCOL, protocol, np.arange(11) * 0.1)
    if name == "voc2006":
        with tarfile.open(shared / "voc2006/annotations.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    dataset = open_dataset(tmp_path if name == "voc2006" else shared / name)
    expected = json.loads((shared / "scoring" / name / "expected.json").read_text())
    annotations = dataset.read(split := expected["split"])
    detections, classes = read_results(shared / "scoring" / name, split, dataset, annotations)
    for protocol, aps in expected["ap"].items():
        assert evaluate(detections, annotations, classes, protocol).as_json()["classes"] == {
            label: pytest.approx({"ap": ap} | expected["totals"][label], abs=1e-9)
            for label, ap in aps.items()
        }


@pytest.mark.parametrize("seed", range(8))
def test_coco_ap_equals_pycocotools(seed):
    annotations, detections = make_random_dataset(seed)
    coco_ids = {annotation.id: int(annotation.id) * 7 % 25 for annotation in annotations}
    categories = {"cat": 1, "dog": 2}

    def make_record(image_id, label, box, **extra_fields):
        bbox = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
        return {
            "image_id": coco_ids[image_id],
            "category_id": categories[label],
            "bbox": bbox,
        } | extra_fields

    objects = [
        make_record(
            annotation.id,
            label,
            box,
            iscrowd=int(crowd),
            area=(box[2] - box[0]) * (box[3] - box[1]),
        )
        for annotation in annotations
        for label, box, crowd in zip(
            annotation.labels, annotation.boxes.tolist(), annotation.difficult, strict=True
        )
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": coco_id} for coco_id in coco_ids.values()],
        "categories": [{"id": coco_id} for coco_id in categories.values()],
        "annotations": [record | {"id": id} for id, record in enumerate(objects, 1)],
    }
    ground_truth.createIndex()
    results = [
        make_record(detection.image, detection.label, detection.box, score=detection.score)
        for detection in detections
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()

    actual = evaluate(detections, annotations, list(categories), "coco", coco_ids)
    expected = reference.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    np.testing.assert_allclose(
        [metrics.ap for metrics in actual.classes.values()], expected, rtol=0, atol=1e-12
    )
    sizes = Ordinary(detections, annotations, list(categories), 0, coco_ids).sizes
    for area_index, (_, ap) in enumerate(sizes.values(), 1):
        defined = (precision := reference.eval["precision"][..., area_index, -1])[precision >= 0]
        assert ap == (pytest.approx(defined.mean(), abs=1e-12) if defined.size else None)


@pytest.mark.parametrize(("protocol", "expected"), [("voc2006", "TFIFF"), ("voc2007", "TFIIF")])
def test_duplicates_on_a_difficult_object_depend_on_the_protocol(protocol, expected):
    annotations = [make_annotation("a", ("cat", GT_BOX), ("cat", DISJOINT_BOX, "difficult"))]
    detections = make_ranked_detections(
        (0, 0, 10, 5), GT_BOX, DISJOINT_BOX, DISJOINT_BOX, (0, 0, 10, 4.9)
    )
    matching = match(detections, annotations, "cat", protocol)
    masks = [matching.true, matching.false, matching.ignored]
    assert ("".join(np.select(masks, list("TFI"), "?")), matching.objects) == (expected, 1)


def test_only_coco_falls_back_to_the_next_unmatched_object():
    annotations = [make_annotation("a", ("cat", GT_BOX), ("cat", (0, 0, 10, 9)))]
    assert match(
        make_ranked_detections(GT_BOX, GT_BOX), annotations, "cat", "voc2010"
    ).true.tolist() == [True, False]
    assert match(
        make_ranked_detections(GT_BOX, GT_BOX), annotations, "cat", "coco"
    ).true.tolist() == [True, True]


@pytest.mark.parametrize(
    ("protocol", "ap"), [("voc2007", 3 / 11), ("voc2010", 1 / 4), ("coco", 25.5 / 101)]
)
def test_undefined_metrics_are_excluded_from_the_mean(protocol, ap):
    annotations = [
        make_annotation("a", ("Cat", GT_BOX), ("dog", GT_BOX)),
        make_annotation("b", ("Cat", GT_BOX)),
    ]
    detections = Detections.concatenate(
        [
            make_ranked_detections(DISJOINT_BOX, GT_BOX),
            make_ranked_detections(GT_BOX, image_id="unannotated"),
        ]
    )
    result = evaluate(detections, annotations, ["cat", "dog", "emu"], protocol)
    assert list(result.classes.values()) == [(pytest.approx(ap), 0, 0), (0, 0, 0), (None,) * 3]
    assert result.mean.ap == pytest.approx(ap / 2)


@pytest.mark.parametrize("protocol", ["voc2007", "coco"])
def test_empty_input_gives_null_metrics(protocol):
    nulls = dict.fromkeys(["ap", "total_recall", "total_precision"])
    expected = {"protocol": protocol, "classes": {"cat": nulls}, "mean": nulls}
    assert evaluate(make_ranked_detections(), [], ["cat"], protocol).as_json() == expected


def test_default_protocol_follows_the_year_and_unknown_ones_are_rejected():
    years = {2006: "voc2006", 2007: "voc2007", 2009: "voc2007", 2012: "voc2010", None: "voc2010"}
    assert {year: get_default_protocol(year) for year in years} == years
    with pytest.raises(InputError, match="voc2011"):
        evaluate(make_ranked_detections(), [], [], "voc2011")


@pytest.mark.parametrize("protocol", ["voc2006", "voc2007", "voc2010", "coco"])
def test_a_crowd_is_an_ignored_region_under_every_protocol(protocol):
    ground_truth = make_annotation("a", ("cat", GT_BOX), ("cat", (0, 0, 100, 100), "difficult"))
    annotations = [replace(ground_truth, crowd=ground_truth.difficult)]
    detections = make_ranked_detections((50, 50, 60, 60), (0, 0, 100, 100), (0, 0, 99, 100), GT_BOX)
    assert evaluate(detections, annotations, ["cat"], protocol).mean[:3] == (1, 0, 0)
    outside = make_ranked_detections((96, 0, 106, 10), GT_BOX)
    assert evaluate(outside, annotations, ["cat"], protocol).mean.ap == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("gt_count", "ap", "warning"), [(150, 1, "all detections"), (60, 0, "on 60")]
)
def test_coco_limit_is_lifted_for_a_crowded_image_and_is_reported(gt_count, ap, warning):
    boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(gt_count)]
    false_positives = [(0, 50, 10, 60)] * (100 if gt_count < 100 else 0)
    annotations = [make_annotation("a", *(("cat", box) for box in boxes))]
    result = evaluate(
        make_ranked_detections(*false_positives, *boxes), annotations, ["cat"], "coco"
    )
    assert result.mean.ap == ap
    assert warning in result.notes[0]


@pytest.mark.parametrize(("tp_count", "point_count"), [(3, 3), (6, 7), (7, 8), (8, 9), (10, 11)])
def test_eleven_recall_points_are_matlabs(tp_count, point_count):
    """MATLAB's fourth point is 3 * 0.1, just above 0.3; its 0.6 and 0.7 are exact."""
    true_positive = np.ones(tp_count, bool)
    ap = curves.compute_average_precision(true_positive, ~true_positive, 10, "voc2006")
    assert ap == pytest.approx(point_count / 11)
