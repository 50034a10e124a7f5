import io
import json
import math
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.box_ops import box_iou
from esslocal.datasets.dataset import open_dataset
from esslocal.images.decoding import read_image
from esslocal.images.value_range import FORMAT_1_DECODING
from scripts.small import SURF_SETTINGS
from tests.commands import parse_metrics, run_cli

FORMAT_1_DIRECTORY = Path(__file__).parent / "stored" / "format-1"
SMALL_SETTINGS = {
    key: int(value) for key, value in (setting.split("=") for setting in SURF_SETTINGS)
}


@pytest.fixture(scope="module")
def model(finished):
    return esslocal.load_model(finished / "model.npz")


@pytest.fixture(scope="module")
def image_path(drawn):
    return open_dataset(drawn).read("val")[0].image


def test_a_path_and_an_array_give_the_same_detections(model, image_path):
    detections = list(model.localize(image_path))
    assert detections
    assert detections == list(model.localize(str(image_path)))
    assert detections == list(model.localize(read_image(image_path)[0]))
    scores = [detection.score for detection in detections]
    assert scores == sorted(scores, reverse=True)


def test_a_large_image_gets_boxes_in_original_pixels(model, image_path):
    small = Image.open(image_path).resize((640, 480))
    original, enlarged = (
        model.localize(np.array(small.resize((640 * factor, 480 * factor)))) for factor in (1, 6)
    )
    assert original.labels[0] == enlarged.labels[0]
    assert box_iou(original.boxes * 6, enlarged.boxes)[0, 0] > 0.7


@pytest.mark.parametrize("image", [np.zeros((90, 90)), np.ones((1, 1, 3)), np.eye(300)[:3]])
def test_blank_and_tiny_images_give_no_detections(model, image):
    assert not len(model.localize(image, -math.inf))


def test_saving_again_gives_the_same_bytes(model, finished, tmp_path):
    model.save(tmp_path / "again.npz")
    assert (tmp_path / "again.npz").read_bytes() == (finished / "model.npz").read_bytes()


def make_oversized_npy_header():
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    )
    return file.getvalue()


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("header", encode_npy(np.frombuffer(b'{"format": 99}', np.uint8)), "format 99.*upgrade"),
        ("header", encode_npy(np.zeros(3)), "damaged"),
        ("class-0.cells", encode_npy(np.array([print], object)), "damaged"),
        ("class-0.cells", encode_npy(np.full((1, 60), np.nan)), "damaged"),
        ("class-0.cells", make_oversized_npy_header(), "damaged"),
        ("class-0.image", encode_npy(np.zeros(2)), "damaged"),
        ("codebook-surf.centres", encode_npy(np.zeros((60, 3))), "damaged"),
        ("codebook-surf.centres", None, "damaged"),
    ],
    ids=range(8),
)
def test_a_tampered_model_is_rejected(finished, image_path, tmp_path, name, content, message):
    with (
        zipfile.ZipFile(finished / "model.npz") as source,
        zipfile.ZipFile(tmp_path / "m.npz", "w") as tampered,
    ):
        for member in source.namelist():
            if replacement := content if member == f"{name}.npy" else source.read(member):
                tampered.writestr(member, replacement)
    with pytest.raises(esslocal.InputError, match=message):
        esslocal.load_model(tmp_path / "m.npz").localize(image_path)


def test_a_truncated_model_is_rejected(finished, tmp_path):
    (tmp_path / "m.npz").write_bytes((finished / "model.npz").read_bytes()[:5000])
    with pytest.raises(esslocal.InputError, match="damaged"):
        esslocal.load_model(tmp_path / "m.npz")


def test_training_and_scoring_in_memory(drawn):
    def load_split(split):
        annotations = open_dataset(drawn).read(split)
        return (
            [read_image(annotation.image)[0] for annotation in annotations],
            [annotation.boxes for annotation in annotations],
            [annotation.labels for annotation in annotations],
        )

    model = esslocal.train(*load_split("train"), config="paper", settings=SMALL_SETTINGS, jobs=1)
    assert esslocal.evaluate(model, *load_split("val")).mean.ap > 0.8
    with pytest.raises(esslocal.InputError, match="2 boxes but 1 labels"):
        esslocal.train([np.eye(9)], [[(0, 0, 1, 1)] * 2], [["a"]])


@pytest.mark.parametrize("name", ["paper", "talk", "classic", "deep"])
def test_stored_models_give_the_same_detections(name, monkeypatch):
    if name == "deep":
        pytest.importorskip("transformers", reason="needs the deep extra")
    monkeypatch.chdir(FORMAT_1_DIRECTORY)  # That model names its tiny backbone by a relative path.
    detections = esslocal.load_model(FORMAT_1_DIRECTORY / f"{name}.npz").localize(
        FORMAT_1_DIRECTORY / "probe.png"
    )
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())[name]
    assert list(detections.labels) == [label for label, _, _ in expected]
    assert detections.scores == pytest.approx([score for _, score, _ in expected], abs=0.02)
    assert detections.boxes == pytest.approx(np.array([box for _, _, box in expected]), abs=1)


def test_a_stored_work_directory_opens_with_all_stages_current(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "copy"))
    rerun = run_cli("run", "data", "--work", "run", "--json")
    assert rerun.stderr.count(": current") == 4
    assert (
        parse_metrics(rerun)["mean"].items()
        >= json.loads(Path("expected.json").read_text())["run"].items()
    )
    weights = esslocal.load_model("run/model.npz").detector.state()[1]
    run_cli("localize", "--work", "run", "--set", "search.method=rows", "--jobs", 1)
    assert parse_metrics(run_cli("evaluate", "--work", "run", "--json")) == parse_metrics(rerun)
    assert esslocal.load_model("run/model.npz").decoding == FORMAT_1_DECODING
    run_cli("train", "--work", "run", "--set", "ranker.C=5", "--jobs", 1)
    retrained = esslocal.load_model("run/model.npz").detector.state()[1]
    assert retrained["class-0.cells"] == pytest.approx(weights["class-0.cells"], rel=1e-3)


def test_a_stored_run_whose_file_extends_a_named_config_stays_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "copy"))
    assert (
        "running"
        not in run_cli("run", "--work", shutil.copytree("run", "a"), "--config", "paper").stderr
    )
    state = json.loads(Path("run/esslocal.json").read_text())
    state["choices"]["config"] = str(config_path := tmp_path / "custom.toml")
    config_path.write_text('extends = "paper"')
    Path("run/esslocal.json").write_text(json.dumps(state))
    for _ in range(2):
        assert run_cli("run", "--work", "run").stderr.count(": current") == 4


def test_a_learned_pixel_range_is_stored_and_used(drawn, tmp_path):
    annotations = open_dataset(drawn).read("train")
    images = [
        read_image(annotation.image)[0][..., 1].astype(np.uint16) + 7000
        for annotation in annotations
    ]
    ground_truth = (
        [annotation.boxes for annotation in annotations],
        [annotation.labels for annotation in annotations],
    )
    esslocal.train(images, *ground_truth, "paper", SMALL_SETTINGS, jobs=1).save(
        tmp_path / "model.npz"
    )
    model = esslocal.load_model(tmp_path / "model.npz")
    assert model.decoding.range == pytest.approx((7000, 7255), abs=40)
    assert esslocal.evaluate(model, images, *ground_truth, jobs=1).mean.ap > 0.7
