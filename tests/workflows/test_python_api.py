"""`load_dataset`, `load_results`, `train` and `evaluate` agree with the command line."""

import json
import shutil

import numpy as np
import pytest

import esslocal
from esslocal import Detections, InputError
from esslocal.config import get_default_name
from tests.commands import parse_metrics, run_cli
from tests.test_model import SMALL_SETTINGS


@pytest.fixture(scope="module")
def expected_aps(finished):
    metrics = parse_metrics(run_cli("evaluate", "--work", finished, "--json"))
    return {label: pytest.approx(row["ap"]) for label, row in metrics["classes"].items()}


def get_aps(evaluation):
    return {label: metrics.ap for label, metrics in evaluation.classes.items()}


def test_a_dataset_has_aligned_lists_and_subsets(drawn):
    dataset = esslocal.load_dataset(str(drawn), "val")
    assert (len(dataset), len(esslocal.load_dataset(drawn))) == (10, 30)
    assert [path.stem for path in dataset.images] == dataset.ids
    assert [*map(len, dataset.boxes)] == [*map(len, dataset.labels)]
    assert dataset[-1].id == "000029"
    assert dataset[::4].ids == ["000020", "000024", "000028"]
    assert "10 images" in repr(dataset)


@pytest.mark.parametrize("split", [None, "train"])
def test_training_on_a_dataset_gives_the_model_of_the_command(drawn, finished, tmp_path, split):
    dataset = esslocal.load_dataset(drawn, split)
    model = esslocal.train(dataset, config="paper", settings=SMALL_SETTINGS, jobs=1)
    model.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").read_bytes() == (finished / "model.npz").read_bytes()


def test_training_on_a_subset_uses_only_its_images(drawn):
    settings = {"features": {"surf": {"words": np.int64(20), "sample": 1500}}}
    subset = esslocal.load_dataset(drawn)[:12]
    model = esslocal.train(subset, config="paper", settings=settings, classes="DICE", jobs=1)
    assert (model.classes, model.about["images"]) == (["dice"], 12)


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [({"boxes": [[(0, 0, 4, 4)]]}, get_default_name()), ({"labels": ["cat"]}, "weak")],
)
def test_the_default_config_is_that_of_the_command(annotations, expected):
    with pytest.raises(InputError, match=f"^{expected}: unknown setting"):
        esslocal.train([np.eye(9)], **annotations, settings={"absent": 1})


def test_a_model_gets_the_metrics_of_the_command(drawn, finished, expected_aps):
    assert get_aps(esslocal.evaluate(finished / "model.npz", drawn, jobs=1)) == expected_aps


def test_results_get_the_metrics_of_the_command(drawn, finished, expected_aps):
    dataset = esslocal.load_dataset(drawn, "val")
    model = esslocal.load_model(finished / "model.npz")
    for results in (
        finished,
        esslocal.load_results(finished),
        esslocal.load_results(finished / "results"),
        Detections.concatenate(model.localize_each(dataset.images, -np.inf)),
    ):
        assert get_aps(esslocal.evaluate(results, dataset)) == expected_aps


def test_image_level_labels_give_classification_metrics(drawn, finished):
    dataset = esslocal.load_dataset(drawn, "val")[:4]
    expected = esslocal.evaluate(finished, dataset, task="classification")
    model = esslocal.load_model(finished / "model.npz")
    assert esslocal.evaluate(model, dataset.images, labels=dataset.labels, jobs=1) == expected
    assert expected.mean.auc > 0.5


def test_results_are_plotted_on_an_item_of_their_dataset(drawn, finished):
    item, results = esslocal.load_dataset(drawn, "val")[0], esslocal.load_results(finished)
    assert results.plot(item) == results[results.images == item.id].plot(item)
    assert results.plot(item) != results[:0].plot(item)


def test_results_of_two_splits_need_a_choice(finished, tmp_path):
    directory = shutil.copytree(finished / "results", tmp_path / "results")
    (directory / "comp3_det_test_cat.txt").write_text("a 0.5 1 1 4 4\n")
    with pytest.raises(InputError, match="test, val; choose one"):
        esslocal.load_results(directory)
    assert list(esslocal.load_results(directory, split="test")) == [("cat", 0.5, (0, 0, 4, 4), "a")]


def test_normalized_results_need_a_dataset(drawn, tmp_path):
    (tmp_path / "000020.txt").write_text("0 0.5 0.5 1 1 0.9\n")
    (tmp_path / "classes.txt").write_text("dice\n")
    with pytest.raises(InputError, match="pass dataset="):
        esslocal.load_results(tmp_path)
    size = esslocal.load_dataset(drawn, "val")[0].size
    assert list(esslocal.load_results(tmp_path, drawn)) == [("dice", 0.9, (0, 0, *size), "000020")]


def test_category_ids_are_not_scored_as_class_names(drawn, tmp_path):
    row = {"image_id": 20, "category_id": 1, "bbox": [1, 2, 30, 40], "score": 0.5}
    (path := tmp_path / "coco.json").write_text(json.dumps([row]))
    results = esslocal.load_results(path)
    assert list(results) == [("1", 0.5, (1, 2, 31, 42), "20")]
    with pytest.raises(InputError, match="category ids"):
        esslocal.evaluate(results, drawn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: esslocal.load_dataset(None), "path"),
        (lambda path: esslocal.load_dataset(path / "absent"), "absent"),
        (lambda path: esslocal.load_dataset(path, "absent"), "absent"),
        (lambda path: esslocal.load_dataset(path, 3), "split"),
        (lambda path: esslocal.load_results(path / "absent"), "absent"),
        (lambda path: esslocal.load_model(3), "path"),
        (lambda path: esslocal.load_model("a.npz", "gpu"), "device"),
        (lambda path: esslocal.train(path, "train"), "by keyword"),
        (lambda path: esslocal.train(path, jobs=0), "jobs"),
        (lambda path: esslocal.train(path, config=3), "config"),
        (lambda path: esslocal.train(path, settings=["seed=1"]), "settings"),
        (lambda path: esslocal.train(path, settings={"seed": None}), "seed"),
        (lambda path: esslocal.train(esslocal.load_dataset(path, "val"), split="train"), "omit"),
        (lambda path: esslocal.train(None), "images"),
        (lambda path: esslocal.train([np.eye(9)]), "needs boxes"),
        (lambda path: esslocal.train([np.eye(9)], 3), "boxes"),
        (lambda path: esslocal.train([np.eye(9)], [[(0, 1), (2,)]]), "boxes of image 0"),
        (lambda path: esslocal.train([np.eye(9)], [[(0, 0, 1, 1)]], [None]), r"labels\[0\]"),
        (lambda path: esslocal.evaluate(None, path), "model"),
        (lambda path: esslocal.evaluate("a.npz", path, protocol="map"), "protocol"),
    ],
)
def test_an_invalid_argument_is_named(drawn, call, message):
    with pytest.raises(InputError, match=message):
        call(drawn)
