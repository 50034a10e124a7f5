"""End-to-end tests of the neural family, on a tiny backbone."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.box_ops import box_iou
from esslocal.datasets.dataset import open_dataset
from esslocal.images.decoding import read_image
from tests.backbones.gpus import forbid_gpu_initialization
from tests.commands import parse_metrics, run_cli, run_pipeline

pytest.importorskip("torch", reason="needs the deep extra")


@pytest.fixture(scope="module")
def training_run(drawn, tmp_path_factory):
    """The work directory and the command's result."""
    work_directory = tmp_path_factory.mktemp("deep")
    return work_directory, run_pipeline(
        drawn, work_directory, "features.dino.patches=18", config="deep"
    )


@pytest.fixture(scope="module")
def model_path(training_run):
    return training_run[0] / "model.npz"


@pytest.fixture(scope="module")
def model(model_path):
    return esslocal.load_model(model_path)


@pytest.fixture(scope="module")
def ground_truth(drawn):
    return open_dataset(drawn).read("val")[0]


@pytest.fixture(scope="module")
def rgb(ground_truth):
    return read_image(ground_truth.image)[0]


@pytest.fixture(scope="module")
def onnx_path(model_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    with forbid_gpu_initialization():
        assert "int8" in run_cli("export", model_path).stderr
    return model_path.with_suffix(".onnx")


def compute_recall(detections, gt_boxes, min_iou=0.5):
    return (box_iou(gt_boxes, detections.boxes).max(axis=1, initial=0) > min_iou).mean()


def test_training_converges_logs_its_recipe_and_is_cached(training_run):
    work_directory, result = training_run
    assert parse_metrics(result)["mean"]["ap"] > 0.8
    assert re.search("chose images 96 pixels long.* on 67% of the patches", result.stderr)
    assert re.search(r"step 12: loss \d+\.\d+, holdout AP \d\.\d+ on \d images", result.stderr)
    assert "running" not in run_cli("run", "--work", work_directory).stderr


def test_the_default_threshold_has_full_recall_and_few_false_positives(model, rgb, ground_truth):
    detections = model.localize(rgb)
    assert compute_recall(detections, ground_truth.boxes) == 1
    assert len(detections) <= len(ground_truth.boxes) + 1


def test_evidence_is_positive_inside_the_box(model, rgb):
    detection = next(iter(model.localize(rgb)))
    x, y, weights = model.evidence(rgb, detection.label)
    left, top, right, bottom = detection.box
    is_inside = (left <= x) & (x < right) & (top <= y) & (y < bottom)
    assert weights[is_inside].mean() > 0 > weights[~is_inside].min()


@pytest.mark.parametrize("image", [np.zeros((90, 90)), np.ones((1, 1, 3))])
def test_uniform_images_have_no_detections(model, image):
    assert not len(model.localize(image, -math.inf))


def test_an_upscaled_image_is_downscaled_and_a_mosaic_is_not(drawn, tmp_path, rgb, ground_truth):
    run_pipeline(drawn, tmp_path, config="deep")  # This model encodes every patch.
    model = esslocal.load_model(tmp_path / "model.npz")
    height, width = rgb.shape[:2]
    upscaled = np.array(Image.fromarray(rgb).resize((8 * width, 8 * height)))
    assert compute_recall(model.localize(upscaled), 8 * ground_truth.boxes) == 1
    offsets = [(x * width, y * height) * 2 for x, y in np.ndindex(4, 4)]
    gt_boxes = np.vstack([ground_truth.boxes + offset for offset in offsets])
    detections = model.localize(np.tile(rgb, (4, 4, 1)))
    assert compute_recall(detections, gt_boxes) > 0.9
    assert len(detections) < 1.5 * len(gt_boxes)


def test_saving_again_gives_the_same_bytes(model, model_path, tmp_path):
    model.save(tmp_path / "again.npz")
    assert (tmp_path / "again.npz").read_bytes() == model_path.read_bytes()


def test_an_array_of_the_wrong_shape_is_rejected(model_path, tmp_path):
    arrays = dict(np.load(model_path))
    np.savez(tmp_path / "m.npz", **arrays | {"transformer.prefix": np.zeros(5)})
    with pytest.raises(esslocal.InputError, match="damaged"):
        esslocal.load_model(tmp_path / "m.npz")


def test_exporting_without_onnxruntime_reports_the_extra(model_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = run_cli("export", model_path, "-o", tmp_path / "m.onnx", status=1)
    assert "need the onnx extra" in result.stderr


def test_an_unavailable_device_is_reported(model_path):
    with pytest.raises(esslocal.InputError, match="no device 'cuda:99'"):
        esslocal.load_model(model_path, "cuda:99")


@pytest.mark.parametrize("size", [(320, 240), (100, 400), (600, 7)])
def test_an_export_matches_its_source_model_at_any_image_size(model, onnx_path, rgb, size):
    image = np.array(Image.fromarray(rgb).resize(size))
    expected = model.localize(image, -math.inf)
    detections = esslocal.load_model(onnx_path).localize(image, -math.inf)
    assert detections.scores[:1] == pytest.approx(expected.scores[:1], abs=0.05)
    confident_boxes = expected.boxes[expected.scores > 0.5]
    assert (box_iou(confident_boxes, detections.boxes).max(axis=1, initial=0) > 0.85).all()


def test_the_manual_s_onnxruntime_example_gives_the_same_boxes(onnx_path, ground_truth, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/deploying.md").read_text()
    (code,) = re.findall(r"```text\n(import numpy.*?)```", manual, re.DOTALL)
    assert len(code.splitlines()) <= 10
    shutil.copy(onnx_path, tmp_path / "photos.onnx")
    shutil.copy(ground_truth.image, tmp_path / "photo.jpg")
    with contextlib.chdir(tmp_path):
        exec(code, variables := {})
    expected = esslocal.load_model(onnx_path).localize(ground_truth.image)
    assert [variables["names"][index] for index in variables["classes"]] == list(expected.labels)
    assert variables["scores"] == pytest.approx(expected.scores, abs=1e-5)
    assert variables["boxes"] == pytest.approx(expected.boxes, abs=0.51)


def test_an_export_computes_the_same_in_several_attention_windows(model, onnx_path, rgb):
    mosaic = np.tile(rgb, (10, 8, 1))
    scale = model.detector.metadata.resize_config.scale_factor
    expected = model.detector.engine(mosaic, scale)
    actual = esslocal.load_model(onnx_path).detector.engine(mosaic, scale)
    confident_boxes = expected.boxes[expected.scores > 0.5]
    assert len(confident_boxes) > 40
    assert (box_iou(confident_boxes, actual.boxes).max(axis=1) > 0.85).mean() > 0.95


def test_localize_exports_once_for_many_images(model_path, onnx_path, drawn, monkeypatch):
    exports = []

    def copy_export(model, path, images):
        exports.append(shutil.copy(onnx_path, path))

    monkeypatch.setattr("esslocal.pipeline.export.export_onnx", copy_export)
    images = sorted(drawn.rglob("*.jpg"))[:3]
    arguments = "localize", *images, "--format", "json", "--device", "cpu", "--model"
    run_cli(*arguments, model_path)
    assert not exports
    monkeypatch.setattr("esslocal.detectors.neural.detector._EXPORT_SECONDS", 0.1)
    results = [run_cli(*arguments, path).stdout for path in (model_path, model_path, onnx_path)]
    assert len(exports) == 1
    assert results[0] == results[1] == results[2]


def test_an_export_runs_without_torch_and_contains_no_paths(onnx_path, ground_truth):
    code = "import sys; sys.modules['torch'] = None; from esslocal.cli import main; main()"
    arguments = "localize", "--model", onnx_path, ground_truth.image, "--format", "json"
    rows = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    assert {row["class"] for row in rows} == set(ground_truth.labels)
    assert b"site-packages" not in onnx_path.read_bytes()
    assert json.loads(run_cli("info", onnx_path).stdout)["about"]["weights"] == "int8"


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-999], lambda data: data[:90_000] + b"????" + data[90_004:], lambda _: b""],
    ids=["truncated", "modified", "empty"],
)
def test_a_damaged_export_is_rejected(onnx_path, tmp_path, corrupt):
    (tmp_path / "m.onnx").write_bytes(corrupt(onnx_path.read_bytes()))
    with pytest.raises(esslocal.InputError, match="damaged, edited, or not exported"):
        esslocal.load_model(tmp_path / "m.onnx")


def test_invalid_exports_are_reported_and_write_nothing(model_path, onnx_path, finished, tmp_path):
    (existing_path := tmp_path / "existing.onnx").write_text("existing")
    assert "--force" in run_cli("export", model_path, "-o", existing_path, status=1).stderr
    output = "-o", tmp_path / "m.onnx"
    assert "words family" in run_cli("export", finished / "model.npz", *output, status=1).stderr
    assert "exported already" in run_cli("export", onnx_path, *output, status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
