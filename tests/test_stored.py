"""Models, an export, work directories and drafts of format 2 must load with unchanged results."""

import json
import math
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import esslocal
from esslocal.datasets.dataset import open_dataset
from tests.commands import run_cli

STORED_DIRECTORY = Path(__file__).parent / "stored"
EXPECTED_RESULTS = json.loads((STORED_DIRECTORY / "format-2/expected.json").read_text())
DRAFT_FORMATS = ["voc", "yolo", "labelme", "coco", "cvat", "label-studio", "csv"]


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    """Run in an unpacked copy of format-2, to which the stored paths are relative."""
    shutil.copytree(STORED_DIRECTORY / "format-1/backbone", tmp_path / "format-1/backbone")
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "format-2", tmp_path / "format-2"))
    with tarfile.open("neural.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.fixture
def float32_torch(monkeypatch):
    """Disable bfloat16, whose rounding error would hide a wrong layer."""
    pytest.importorskip("torch", reason="needs the deep extra")
    monkeypatch.setattr("esslocal.detectors.neural.torch_engine.has_bfloat16", lambda _: False)


def assert_stored_detections(model_path, score_tolerance):
    """Compare the best detections, regardless of the threshold, and then the threshold."""
    model, expected = esslocal.load_model(model_path, "cpu"), EXPECTED_RESULTS["models"][model_path]
    assert model.classes == ["board", "dice", "target"]
    for image_path, rows in expected["detections"].items():
        labels, scores, boxes = zip(*rows, strict=True)
        detections = model.localize(image_path, -math.inf).select(slice(len(rows)))
        assert tuple(detections.labels) == labels
        assert detections.scores == pytest.approx(scores, abs=score_tolerance)
        assert detections.boxes == pytest.approx(np.array(boxes), abs=1)
    assert model.detector.min_score == pytest.approx(expected["min_score"])


def assert_work_directory_is_current(name):
    model_bytes = Path(name, "model.npz").read_bytes()
    result = run_cli("run", "--work", name, "--jobs", 1, "--json")
    assert "running" not in result.stderr
    assert Path(name, "model.npz").read_bytes() == model_bytes
    metrics = json.loads(result.stdout)["mean"]
    expected = EXPECTED_RESULTS["work_directories"][name]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def read_objects(directory, drafts):
    """Map each image id to its [label, box] rows, including untouched drafts if `drafts`."""
    return {
        annotation.id: [
            *map(list, zip(annotation.labels, annotation.boxes.round().tolist(), strict=True))
        ]
        for annotation in open_dataset(directory).read("all", drafts=drafts)
    }


@pytest.mark.parametrize("model_path", ["paper-run/model.npz", "talk.npz", "classic.npz"])
def test_classical_model_gives_the_stored_detections(model_path):
    assert_stored_detections(model_path, score_tolerance=0.02)


@pytest.mark.usefixtures("float32_torch")
def test_neural_model_gives_the_stored_detections():
    assert_stored_detections("neural-run/model.npz", score_tolerance=0.0005)


@pytest.mark.usefixtures("float32_torch")
def test_neural_model_gives_the_stored_evidence():
    """The tiny backbone's layer norms are nearly equal, so offsets make a swap of two visible."""
    arrays = dict(np.load("neural-run/model.npz"))
    for name, array in arrays.items():
        if name.startswith("transformer.layers.") and array.ndim == 1:
            phases = np.arange(len(array)) * (zlib.crc32(name.encode()) % 1000)
            arrays[name] = (array + 0.5 * np.cos(phases)).astype(array.dtype)
    np.savez("offset.npz", **arrays)
    model, expected = esslocal.load_model("offset.npz", "cpu"), EXPECTED_RESULTS["evidence"]
    weights = model.evidence(expected["image"], expected["label"]).weights
    assert weights[:: expected["stride"]] == pytest.approx(expected["weights"], abs=0.001)


def test_neural_model_is_saved_under_the_stored_names(tmp_path):
    pytest.importorskip("torch", reason="needs the deep extra")
    model = esslocal.load_model("neural-run/model.npz", "cpu")
    model.save(tmp_path / "saved.npz")
    assert np.load(tmp_path / "saved.npz").files == np.load("neural-run/model.npz").files


def test_onnx_export_gives_the_stored_detections():
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    assert_stored_detections("neural.onnx", score_tolerance=0.01)


def test_paper_work_directory_is_current():
    assert_work_directory_is_current("paper-run")


def test_neural_work_directory_is_current():
    pytest.importorskip("torch", reason="needs the deep extra")
    assert_work_directory_is_current("neural-run")


@pytest.mark.parametrize("format_name", DRAFT_FORMATS)
def test_only_corrected_and_accepted_drafts_are_labels(format_name):
    directory, expected = Path("drafts", format_name), EXPECTED_RESULTS["drafts"]
    assert read_objects(directory, drafts=False) == expected["labels"]
    assert read_objects(directory, drafts=True) == expected["labels"] | expected["untouched"]


@pytest.mark.parametrize("format_name", DRAFT_FORMATS)
def test_prelabel_keeps_the_stored_labels(format_name):
    directory = Path("drafts", format_name)
    run_cli("prelabel", directory, "--model", "paper-run/model.npz", "--jobs", 1)
    assert read_objects(directory, drafts=False) == EXPECTED_RESULTS["drafts"]["labels"]
