"""A dataset gives the same detections in four formats, even with the work directory inside it."""

import json
import shutil

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.images.decoding import read_image_size
from tests.commands import parse_metrics, read_result_files, run_cli, run_pipeline


def convert_dataset(voc_root, root, format_name):
    """Write the VOC dataset at `voc_root` to `root` in the format `xml`, `coco` or `yolo`."""
    dataset = open_dataset(voc_root)
    classes = sorted({label for annotation in dataset.read("train") for label in annotation.labels})
    for split in ("train", "val"):
        (directory := root / split).mkdir(parents=True)
        coco = {"images": [], "annotations": [], "info": {}}
        coco["categories"] = [{"id": 7 * i + 3, "name": name} for i, name in enumerate(classes)]
        for image_id, annotation in enumerate(dataset.read(split), 500):
            image = annotation.image
            shutil.copy(image, directory)
            (width, height), yolo_lines = read_image_size(image), []
            coco["images"].append(
                {"id": image_id, "file_name": image.name, "width": width, "height": height}
            )
            for label, box in zip(annotation.labels, annotation.boxes.tolist(), strict=True):
                left, top, right, bottom = box
                class_index, w, h = classes.index(label), right - left, bottom - top
                x, y = left + w / 2, top + h / 2
                yolo_lines.append(
                    f"{class_index} {x / width} {y / height} {w / width} {h / height}\n"
                )
                coco["annotations"].append(
                    {
                        "id": len(coco["annotations"]) + 1,
                        "image_id": image_id,
                        "category_id": 7 * class_index + 3,
                        "bbox": [left, top, w, h],
                        "area": w * h,
                        "iscrowd": 0,
                    }
                )
            if format_name == "xml":
                shutil.copy(voc_root / f"Annotations/{annotation.id}.xml", directory)
            if format_name == "yolo":
                (directory / f"{annotation.id}.txt").write_text("".join(yolo_lines))
                (root / "classes.txt").write_text("\n".join(classes))
        if format_name == "coco":
            (directory / "labels.json").write_text(json.dumps(coco))
    return root


@pytest.mark.parametrize("format_name", ["xml", "coco", "yolo"])
def test_detections_do_not_depend_on_the_format(drawn, finished, tmp_path, format_name):
    run_pipeline(convert_dataset(drawn, tmp_path, format_name), tmp_path / "work")
    assert read_result_files(tmp_path / "work") == read_result_files(finished)
    assert "running" not in run_cli("run", "--work", tmp_path / "work").stderr


def test_pycocotools_loads_the_output_and_computes_the_same_ap(drawn, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    dataset = convert_dataset(drawn, tmp_path / "data", "coco")
    work, output = tmp_path / "work", tmp_path / "out.json"
    ap = parse_metrics(run_pipeline(dataset, work, extra=["--protocol", "coco"]))["mean"]["ap"]
    options = "--format", "coco", "--dataset", dataset, "-o", output, "--jobs", 1
    run_cli("localize", "--model", work / "model.npz", dataset / "val", *options)
    ground_truth = COCO(dataset / "val/labels.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(output)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert ap == pytest.approx(reference.stats[0], abs=1e-6)
    assert ap > 0.1
