"""Runs on image-level labels, cross-validation, list-file splits and `evaluate --model`."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

import esslocal
from esslocal.boxes import Annotation
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.folds import assign_folds
from esslocal.detectors import registry
from esslocal.pipeline.plan import load_saved_plan
from esslocal.pipeline.workdir import WorkDir
from tests.commands import parse_metrics, read_result_files, run_cli
from tests.detectors.toy import Toy, ToyDetector


class ImageLevelToy(Toy):
    """Scores a colour by the fraction of its pixels that are in images of the class."""

    uses_boxes = False

    def fit(self, samples, settings, run):
        assert not any(sample.boxes.size or sample.ignored.size for sample in samples)
        counts = np.array(
            [
                np.bincount(load()["colours"].ravel(), minlength=settings.levels**3)
                for load in self.extract(samples, settings, run)
            ]
        )
        is_present = [
            [index in sample.image_labels for sample in samples]
            for index in range(len(run.classes))
        ]
        return ToyDetector(settings, run.classes, is_present @ counts / (counts.sum(0) + 1) - 0.8)


@pytest.fixture
def run_toy(tmp_path, monkeypatch):
    """A function that runs a toy family on a dataset, in a work directory under `tmp_path`."""
    for name, family in ("boxes-toy", Toy), ("labels-toy", ImageLevelToy):
        import_path = f"{family.__module__}:{family.__name__}"
        monkeypatch.setitem(registry.BUILT_IN_FAMILIES, name, import_path)
        (tmp_path / f"{name}.toml").write_text(f'family = "{name}"\nlevels = 6')

    def run_family(dataset, *options, family="boxes-toy", work="work", status=0):
        paths = "--work", tmp_path / work, "--config", tmp_path / f"{family}.toml"
        return run_cli("run", dataset, *paths, "--jobs", 1, "--json", *options, status=status)

    return run_family


@pytest.fixture
def class_directories(drawn, tmp_path):
    for image in open_dataset(drawn).read("all"):
        split = "train" if int(image.id) < 20 else "val"
        (directory := tmp_path / "classes" / split / image.labels[0]).mkdir(0o777, True, True)
        shutil.copy(image.image, directory)
    return tmp_path / "classes"


def test_class_directories_give_classification_metrics_and_pictures(
    run_toy, class_directories, drawn, tmp_path
):
    metrics = parse_metrics(run_toy(class_directories, family="labels-toy"))
    assert metrics["task"] == "classification"
    assert metrics["mean"]["auc"] > 0.6
    assert sum(row["positive_count"] for row in metrics["classes"].values()) == 10
    work = tmp_path / "work"
    assert {path.stem for path in work.glob("pictures/*.jpg")} == {*metrics["classes"]}
    run_cli("report", "--work", work)
    assert (work / "report.html").read_text("utf-8").count("data:image/jpeg") == 3
    model = "--model", work / "model.npz"
    for source in (model, ("--results", work / "results")):
        result = run_cli("evaluate", *source, "--dataset", class_directories, "--json")
        assert parse_metrics(result) == metrics
    assert "CorLoc" in run_cli("evaluate", *model, "--dataset", drawn).stdout
    assert "--config weak" in run_toy(class_directories, work="other", status=1).stderr


def test_the_default_config_depends_on_the_labels(class_directories, drawn, tmp_path):
    configs = []
    for dataset in (class_directories, drawn):
        (work := WorkDir(tmp_path / "work")).update_options(dataset)
        configs.append(work.resolve_config(None, ()).family)
    assert configs[0] == "weak" != configs[1]


def test_training_boxes_affect_no_stage_of_an_image_level_family(run_toy, data, tmp_path):
    metrics = parse_metrics(run_toy(data, family="labels-toy"))
    assert metrics["mean"]["corloc"] == metrics["mean"]["total_precision"] > 0
    rng = np.random.default_rng(0)
    for path in sorted(data.glob("Annotations/*.xml"))[:20]:
        pattern = r"(?<=m(?:in|ax)>)\d+"
        path.write_text(re.sub(pattern, lambda _: str(rng.integers(-900, 900)), path.read_text()))
    assert "running" not in run_toy(data, family="labels-toy").stderr
    assert parse_metrics(run_toy(data, family="labels-toy", work="other")) == metrics
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.npz")}) == 1


def test_a_model_scores_as_its_run_does(run_toy, data, tmp_path):
    metrics = parse_metrics(run_toy(data))
    command = "evaluate", "--model", tmp_path / "work/model.npz", "--dataset", data, "--json"
    assert parse_metrics(run_cli(*command))["classes"] == metrics["classes"]
    for path in data.glob("Annotations/*.xml"):
        path.write_text(path.read_text().replace("dice", "emu"))
    assert "not in the model, so their AP is 0" in (result := run_cli(*command)).stderr
    assert parse_metrics(result)["classes"]["emu"]["ap"] == 0
    (data / "JPEGImages/000029.jpg").write_text("damaged")
    assert "000029.jpg" in run_cli(*command, status=1).stderr


def test_scoring_a_model_on_its_training_images_warns(run_toy, drawn, tmp_path, capsys):
    run_toy(drawn)
    model_path, warning = tmp_path / "work/model.npz", "was trained on 20 scored images"
    command = "evaluate", "--model", model_path, "--dataset", drawn, "--split"
    assert warning in run_cli(*command, "all").stderr
    assert "was trained on" not in run_cli(*command, "val").stderr
    esslocal.evaluate(model_path, drawn, split="all", jobs=1)
    assert warning in capsys.readouterr().err


def test_a_list_file_is_a_split(run_toy, drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hard.txt").write_text(f"000001\n000002.jpg\n{drawn}/JPEGImages/000025.jpg\n")
    metrics = parse_metrics(run_toy(drawn, "--test-split", "hard.txt"))
    assert "comp3_det_hard_dice.txt" in read_result_files(tmp_path / "work")
    model = "--model", "work/model.npz", "--dataset", drawn, "--split", "hard.txt"
    assert parse_metrics(run_cli("evaluate", *model, "--json"))["mean"] == metrics["mean"]
    monkeypatch.chdir(drawn)
    status = json.loads(run_cli("status", "--work", tmp_path / "work", "--json").stdout)
    assert (len(status["train"]), len(status["test"])) == (18, 3)
    assert "train: current" in run_toy(drawn, "--test-split", "val").stderr
    (tmp_path / "val.txt").write_text("000025\nmissing\n")
    assert "line 2" in run_toy(drawn, "--test-split", tmp_path / "val.txt", status=1).stderr


def test_results_of_other_splits_stay_until_the_model_changes(run_toy, data, tmp_path):
    for split, numbers in ("val", range(20, 25)), ("test", range(25, 30)):
        (data / f"ImageSets/Main/{split}.txt").write_text("\n".join(map("{:06}".format, numbers)))
    work, val_metrics = tmp_path / "work", parse_metrics(run_toy(data))
    val_files = read_result_files(work)
    run_cli("evaluate", "--work", work, "--split", "test", status=1)
    test_metrics = parse_metrics(run_toy(data, "--test-split", "test"))
    assert read_result_files(work).items() > val_files.items()
    for options, expected in (("--split", "val"), val_metrics), ((), test_metrics):
        assert parse_metrics(run_cli("evaluate", "--work", work, "--json", *options)) == expected
    assert "running" not in run_toy(data, "--test-split", "val").stderr
    run_toy(data, "--set", "levels=5")
    assert read_result_files(work).keys() == val_files.keys()


def test_each_image_is_scored_by_a_model_that_excludes_its_fold(run_toy, data, tmp_path):
    for directory, suffix in ("JPEGImages", "jpg"), ("Annotations", "xml"):
        shutil.copy(data / directory / f"000000.{suffix}", data / directory / f"000029.{suffix}")
    metrics = parse_metrics(run_toy(data, "--folds", 3))
    fold_by_image = load_saved_plan(tmp_path / "work").selection.fold_by_image
    assert len(fold_by_image) == 30
    assert fold_by_image["000000"] == fold_by_image["000029"]
    assert "running" not in run_toy(data).stderr

    for name, is_test in ("fold", True), ("rest", False):
        ids = [id for id, fold in fold_by_image.items() if (fold == 1) == is_test]
        (tmp_path / f"{name}.txt").write_text("\n".join(ids))
    splits = "--train-split", tmp_path / "rest.txt", "--test-split", tmp_path / "fold.txt"
    assert (
        parse_metrics(run_toy(data, *splits, work="other"))["mean"]["ap"]
        == metrics["folds"]["ap"][1]
    )
    assert "from 2 to 29" in run_toy(data, "--folds", 30, status=1).stderr
    run_toy(data, "--folds", 3, "--test-split", "val", status=2)
    assert "folds" not in parse_metrics(run_toy(data, "--folds", 0))
    assert not [*tmp_path.glob("work/folds/*")]


def test_folds_are_stratified_and_balanced():
    labels = ["rare"] * 5 + ["common"] * 26
    images = [
        Annotation(str(index), (label,), np.ones((1, 4)), np.zeros(1, bool))
        for index, label in enumerate(labels)
    ]
    folds = [*assign_folds(images, {image.id: image.id for image in images}, 5).values()]
    assert sorted(folds[:5]) == [0, 1, 2, 3, 4]
    assert sorted(Counter(folds).values()) == [6, 6, 6, 6, 7]
