"""End-to-end tests of the weak family, on coloured rectangles and a tiny backbone."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.box_ops import box_iou
from esslocal.boxes import Detections
from esslocal.formats.annotations.voc import format_xml
from esslocal.formats.model_npz import read_archive, write_archive
from esslocal.utils.errors import InputError
from esslocal.utils.files import write_bytes
from tests.commands import BACKBONE_PATH, parse_metrics, run_cli

pytest.importorskip("torch", reason="needs the deep extra")

IMAGE_SIZE = 128, 96
COLOUR_BY_CLASS = {"blue": (30, 30, 230), "red": (230, 30, 30)}
IMAGE_COUNT = 24
OVERRIDES = f"features.dino.model='{BACKBONE_PATH}'", "features.dino.patches=108"


def sample_box(rng):
    size = rng.integers(36, 56, 2)
    top_left = rng.integers(6, np.subtract(IMAGE_SIZE, size) - 6)
    return np.hstack([top_left, top_left + size])


def write_dataset(directory, scramble_training_boxes=False):
    """Write a VOC dataset with one rectangle per image; every fourth pair of images is `val`."""
    ids_by_split = {"train": [], "val": []}
    for index in range(IMAGE_COUNT):
        rng, split = np.random.default_rng(index), "train" if index % 8 < 6 else "val"
        label, boxes = list(COLOUR_BY_CLASS)[index % 2], [sample_box(rng)]
        rgb = rng.integers(100, 156, (*IMAGE_SIZE[::-1], 3), np.uint8)
        left, top, right, bottom = boxes[0]
        rgb[top:bottom, left:right] = COLOUR_BY_CLASS[label]
        image_path = directory / "JPEGImages" / f"{index}.png"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rgb).save(image_path)
        if scramble_training_boxes and split == "train":
            boxes = [sample_box(rng) for _ in range(rng.integers(1, 4))]
        objects = Detections.of(label, np.ones(len(boxes)), boxes)
        annotation = format_xml(image_path, IMAGE_SIZE, objects)
        write_bytes(directory / "Annotations" / f"{index}.xml", annotation)
        ids_by_split[split].append(f"{index}\n")
    for split, lines in ids_by_split.items():
        write_bytes(directory / "ImageSets/Main" / f"{split}.txt", "".join(lines).encode())
    return directory


def run_weak(dataset, work_directory, steps=80):
    overrides = (f"--set={override}" for override in (*OVERRIDES, f"training.steps={steps}"))
    arguments = dataset, "--work", work_directory, "--config", "weak", "--jobs", 1
    return run_cli("run", *arguments, *overrides, "--json")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rectangles"))


@pytest.fixture(scope="module")
def training_run(dataset, tmp_path_factory):
    """The work directory and the printed metrics."""
    work_directory = tmp_path_factory.mktemp("weak")
    return work_directory, parse_metrics(run_weak(dataset, work_directory))


@pytest.fixture(scope="module")
def model_path(training_run):
    return training_run[0] / "model.npz"


@pytest.fixture(scope="module")
def model(model_path):
    return esslocal.load_model(model_path)


@pytest.fixture(scope="module")
def image_path(dataset):
    """A `val` image with a blue rectangle, whose box is `expected_box`."""
    return dataset / "JPEGImages/6.png"


@pytest.fixture(scope="module")
def expected_box():
    return sample_box(np.random.default_rng(6))


def test_training_localizes_objects_from_image_labels(training_run):
    assert training_run[1]["mean"]["ap"] > 0.9


def test_scrambled_training_boxes_give_the_same_model_file(dataset, model_path, tmp_path):
    scrambled = write_dataset(tmp_path / "data", scramble_training_boxes=True)
    annotation_name = Path("Annotations/0.xml")
    assert (scrambled / annotation_name).read_text() != (dataset / annotation_name).read_text()
    run_weak(scrambled, tmp_path / "work")
    assert (tmp_path / "work/model.npz").read_bytes() == model_path.read_bytes()


def test_model_file_reproduces_the_detections_from_cached_features(training_run, model, image_path):
    (results_path,) = (training_run[0] / "results").glob("*_blue.txt")
    rows = np.loadtxt(results_path, ndmin=2)
    expected = max(rows[rows[:, 0] == 6, 1:].tolist())
    actual = next(iter(model.localize(image_path)))
    assert actual.label == "blue"
    assert [actual.score, *np.add(actual.box, [1, 1, 0, 0])] == pytest.approx(expected, abs=1e-5)


def test_evidence_is_positive_inside_the_object(model, image_path, expected_box):
    x, y, weights = model.evidence(image_path, "blue")
    centre = np.average([x, y], axis=1, weights=weights.clip(0))
    assert centre == pytest.approx(expected_box.reshape(2, 2).mean(0), abs=6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (700, 5), (60, 60, 4)])
def test_unusual_image_shapes_give_boxes_inside_the_image(model, shape):
    rgb = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    detections = model.localize(rgb, -math.inf)
    assert np.isfinite(detections.scores).all()
    assert (detections.boxes >= 0).all()
    assert (detections.boxes <= shape[1::-1] * 2).all()


def test_prelabel_writes_drafts(model_path, image_path, tmp_path):
    shutil.copy(image_path, tmp_path)
    run_cli("prelabel", "--model", model_path, tmp_path, "--format", "voc", "--jobs", 1)
    assert "<name>blue</name>" in next(tmp_path.rglob("6.xml")).read_text()


def test_exported_model_agrees_with_the_original(model, model_path, image_path, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    run_cli("export", model_path, "--output", tmp_path / "model.onnx")
    exported = esslocal.load_model(tmp_path / "model.onnx")
    with Image.open(image_path) as image:
        for rgb in (np.asarray(image), np.asarray(image.resize((90, 160)))):
            expected, actual = model.localize(rgb), exported.localize(rgb)
            assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.05)
            assert box_iou(actual.boxes, expected.boxes)[0, 0] > 0.8
    assert np.isfinite(exported.localize(np.zeros((1, 900), np.uint8), -math.inf).scores).all()


def test_one_class_with_no_negative_image_is_localized(dataset, image_path, expected_box, tmp_path):
    (tmp_path / "data/blue").mkdir(parents=True)
    for index in range(8, IMAGE_COUNT, 2):
        shutil.copy(dataset / f"JPEGImages/{index}.png", tmp_path / "data/blue")
    labels_path = tmp_path / "data/labels.csv"
    rows = (f"blue/{path.name},blue\n" for path in sorted(tmp_path.glob("data/blue/*")))
    labels_path.write_text("filename,label\n" + "".join(rows))
    run_weak(tmp_path / "data", tmp_path / "work", steps=40)
    detections = esslocal.load_model(tmp_path / "work/model.npz").localize(image_path, -math.inf)
    assert box_iou(detections.boxes, expected_box[None])[0, 0] > 0.5


def test_missing_array_is_reported_as_a_damaged_model(model_path, tmp_path):
    header, arrays = read_archive(model_path)
    del arrays["head.feature_mean"]
    write_archive(tmp_path / "model.npz", header, arrays)
    with pytest.raises(InputError, match="damaged"):
        esslocal.load_model(tmp_path / "model.npz")
