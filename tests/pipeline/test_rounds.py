"""Labelling rounds, with a toy family whose weights count the trainings that they went through."""

import shutil

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal.detectors.registry import BUILT_IN_FAMILIES
from esslocal.formats.synthetic import draw_dataset
from esslocal.pipeline.lineage import build_lineage
from esslocal.samples import Sample
from tests.commands import parse_metrics, run_cli
from tests.detectors.toy import Toy


class WarmToy(Toy):
    """Marks a model's weights with their number of warm starts, and logs each `is_seen` mask."""

    supports_warm_start = True
    seen_masks = []  # noqa: RUF012

    def fit(self, samples, settings, run):
        detector = super().fit(samples, settings, run)
        detector.weights = detector.weights.copy()
        detector.weights[0, 0] = 0
        return detector

    def fine_tune(self, samples, settings, run, warm_start):
        detector = self.fit(samples, settings, run)
        detector.weights[0, 0] = warm_start.detector.weights[0, 0] + 1
        self.seen_masks.append(warm_start.is_seen.tolist())
        return detector


class Project:
    """A dataset of 14 images, whose splits are chosen by index, and a work directory."""

    def __init__(self, dataset, directory):
        self.dataset, self.directory, self.work = dataset, directory, directory / "work"
        self.config = directory / "toy.toml"
        self.config.write_text('family = "warm_toy"\n[data]\nmin_examples = 1')

    def write_list(self, name, indices):
        path = self.directory / f"{name}.txt"
        path.write_text("".join(f"{index:06d}\n" for index in indices))
        return path

    def run(self, train, test=(12, 13), *options, work=None, status=0, command="run"):
        splits = ["--train-split", self.write_list("labelled", train)]
        if test:
            splits += ["--test-split", self.write_list("scored", test)]
        arguments = "--work", work or self.work, "--config", self.config, "--jobs", 1, *options
        return run_cli(command, self.dataset, *splits, *arguments, status=status)

    def count_warm_starts(self, work=None):
        return esslocal.load_model((work or self.work) / "model.npz").detector.weights[0, 0]


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    draw_dataset(directory := tmp_path_factory.mktemp("rounds"), images=14)
    return directory


@pytest.fixture
def project(small_dataset, tmp_path, monkeypatch):
    """A project whose first round has trained on the images 0 to 5."""
    monkeypatch.setitem(BUILT_IN_FAMILIES, "warm_toy", f"{__name__}:WarmToy")
    project = Project(shutil.copytree(small_dataset, tmp_path / "data"), tmp_path)
    project.run(range(6))
    return project


def test_added_images_start_from_the_previous_model_which_is_kept_and_compared(project):
    first_bytes = (project.work / "model.npz").read_bytes()
    metrics = parse_metrics(project.run(range(8), (11, 12, 13), "--json"))
    assert project.count_warm_starts() == 1
    assert WarmToy.seen_masks[-1] == [True] * 6 + [False] * 2
    assert (project.work / "rounds/model-1.npz").read_bytes() == first_bytes
    counts = [(row["round"], row["train_images"], row["test_images"]) for row in metrics["rounds"]]
    assert counts == [(1, 6, 3), (2, 8, 3)]
    assert "train: current" in project.run(range(8), (11, 12, 13)).stderr
    assert "COCO AP\n1 " in run_cli("evaluate", "--work", project.work, "--table=ordinary").stdout

    second_bytes = (project.work / "model.npz").read_bytes()
    shutil.rmtree(project.work / "cache")
    project.run(range(8))
    assert (project.work / "model.npz").read_bytes() == second_bytes
    project.run(range(9))
    assert project.count_warm_starts() == 2
    assert (project.work / "rounds/model-2.npz").read_bytes() == second_bytes


@pytest.mark.parametrize(
    ("train", "test", "options", "reason"),
    [
        (range(1, 8), (12, 13), (), "the training split lacks 1 image"),
        (range(1, 8), (0, 12, 13), (), "the previous weights were trained on 1 test image"),
        (range(8), (), ("--folds=2",), "the previous weights were trained on 6 test images"),
        (range(8), (12, 13), ("--classes=board,dice",), "labels were removed or changed in"),
        (range(8), (12, 13), ("--set=levels=5",), "levels changed"),
        (range(8), (12, 13), ("--init=none",), "the work directory has --init none"),
    ],
)
def test_a_round_trains_anew_with_the_reason(project, train, test, options, reason):
    result = project.run(train, test, "--json", *options)
    assert f"training anew, since {reason}" in result.stderr
    assert project.count_warm_starts() == 0
    assert (project.work / "rounds/model-1.npz").is_file()
    assert parse_metrics(result)["rounds"][0]["test_images"] == 2


def test_an_added_class_is_a_warm_start_and_init_none_undoes_it(project):
    project.run(range(6), (12, 13), "--classes=dice")
    metrics = parse_metrics(project.run(range(6), (11, 12, 13), "--classes=", "--json"))
    previous, current = metrics["rounds"]
    assert 0 < previous["ap50"] < current["ap50"] == metrics["mean"]["ap50"]
    assert project.count_warm_starts() == 1
    assert "localize: running" in project.run(range(6), (12, 13), "--init=none").stderr
    assert project.count_warm_starts() == 0
    assert "train: current" in project.run(range(6), (12, 13), "--init=auto").stderr


def test_init_rejects_test_images_that_any_ancestor_saw(project, tmp_path):
    second, third = tmp_path / "second", tmp_path / "third"
    project.run(range(6, 9), (12, 13), "--init", project.work / "model.npz", work=second)
    shutil.rmtree(project.work)
    project.run(range(6, 10), work=second)
    assert project.count_warm_starts(second) == 2

    image_path = project.dataset / "JPEGImages/000000.jpg"
    Image.open(image_path).save(image_path, quality=60)
    init = "--init", second / "model.npz"
    result = project.run(range(8, 12), (0, 13), *init, work=third, status=1)
    assert "trained on 1 test image, such as 000000" in result.stderr
    result = project.run(range(8, 12), (), "--folds=2", *init, work=third, status=1)
    assert "trained on 2 test images" in result.stderr
    project.run((0, 9, 10), (12, 13), *init, work=third)
    assert WarmToy.seen_masks[-1] == [True, True, False]
    result = project.run((0, 9, 10), (1, 13), work=third, status=1)
    assert "trained on 1 test image, such as 000001" in result.stderr


def test_a_sweep_starts_from_init_but_never_from_its_previous_runs(project, tmp_path):
    options = "--val-split", project.write_list("tuning", (12, 13)), "--init"
    for train in (range(7), range(8)):
        arguments = train, (), *options, project.work / "model.npz"
        project.run(*arguments, work=tmp_path / "sweep", command="sweep")
        assert project.count_warm_starts(tmp_path / "sweep/runs/seed=0") == 1


def test_train_takes_a_model_or_its_file_and_defaults_to_its_settings(project):
    model = esslocal.train(project.dataset, init=project.work / "model.npz", jobs=1)
    image = np.asarray(Image.open(project.dataset / "JPEGImages/000013.jpg"))
    model = esslocal.train([image], [[[9, 9, 80, 80]]], init=model, jobs=1)
    assert (model.classes, model.detector.weights[0, 0]) == (["object"], 2)


def test_init_rejects_unsuitable_files(project, finished, tmp_path):
    for path, message in (
        (finished / "model.npz", "it is of the words family"),
        (tmp_path / "missing.npz", "init must be a model.npz file"),
        (project.config, "not an esslocal model"),
    ):
        assert message in project.run(range(6), (12, 13), "--init", path, status=1).stderr
    assert "train: current" in project.run(range(6)).stderr


def test_a_copy_is_recognized_by_its_pixels_and_boxes(small_dataset):
    def make_sample(image, box):
        return Sample(
            "", np.asarray(image), "", image.size, np.array([box]), *[np.zeros(1, int)] * 2
        )

    image, other = (Image.open(small_dataset / f"JPEGImages/00000{index}.jpg") for index in (0, 1))
    lineage = build_lineage([make_sample(image, [20, 20, 100, 100])], ["board"], None)
    lineage.images = {"original": lineage.images[""]}
    samples = [
        make_sample(image.resize((128, 96)), [10, 10, 50, 50]),
        make_sample(image, [60, 20, 140, 100]),
        make_sample(other, [20, 20, 100, 100]),
    ]
    assert lineage.find_seen(samples, []).tolist() == [True, False, False]
