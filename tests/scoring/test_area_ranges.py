import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from esslocal.datasets.dataset import open_dataset
from esslocal.workflows.evaluate import MetricOptions, evaluate_external_results
from tests.formats.samples import make_coco_dataset, write_file


@pytest.mark.parametrize("seed", range(3))
def test_ap_by_size_equals_that_of_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    annotations, results = [], []
    for index in range(150):
        bbox = np.append(rng.integers(0, 100, 2), rng.integers(15, 170, 2))
        row = {"image_id": index % 20, "category_id": int(rng.integers(1, 3))}
        area = (
            bbox[2:].prod() * rng.uniform(0.2, 1) if index % 10 else (32**2, 96**2)[index % 3 > 0]
        )
        fields = {"id": index + 1, "area": area, "iscrowd": int(index % 17 == 0)}
        annotations.append(row | fields | {"bbox": bbox.tolist()})
        results += [
            row | {"bbox": (bbox + rng.uniform(-8, 8, 4)).tolist(), "score": rng.random()}
            for _ in range(rng.integers(0, 3))
        ]
    content = {
        "images": [{"id": index, "file_name": f"im{index}.jpg"} for index in range(20)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": annotations,
    }
    dataset_path = write_file(tmp_path / "set/instances_val.json", json.dumps(content))
    results_path = write_file(tmp_path / "results.json", json.dumps(results))
    ground_truth = COCO(dataset_path)
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    output = evaluate_external_results(
        results_path, dataset_path, MetricOptions("json"), split="val"
    )
    aps = [metrics["coco_ap"] for metrics in json.loads(output)["sizes"].values()]
    assert aps == pytest.approx(reference.stats[3:6], abs=1e-12)


@pytest.mark.parametrize("area", [None, 0, "", [], -1])
def test_placeholder_areas_are_unknown_and_others_follow_a_resized_image(tmp_path, area):
    content = make_coco_dataset(["001"])
    content["annotations"][0]["area"], content["annotations"][1]["area"] = area, "50"
    Image.new("L", (194, 122)).save(tmp_path / "001.png")
    (annotation,) = open_dataset(write_file(tmp_path / "a.json", json.dumps(content))).read("all")
    np.testing.assert_array_equal(annotation.areas, [np.nan, 200])
    assert annotation.select(np.array([False, True])).areas.tolist() == [200]
