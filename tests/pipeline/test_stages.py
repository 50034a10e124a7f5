"""The stages: staleness, recovery from damage, and ownership of files."""

import json
import re
import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

from esslocal.datasets.dataset import open_dataset
from esslocal.detectors.classical import descriptors
from esslocal.pipeline import cache as cache_module
from esslocal.pipeline.workdir import lock_work_directory
from tests.commands import (
    build_config_options,
    parse_metrics,
    read_result_files,
    run_cli,
    run_pipeline,
)


def list_run_stages(result):
    """Return the names of the stages that a command ran."""
    return re.findall(r"(\w+): running", result.stderr)


def test_the_five_commands_equal_run(drawn, finished, tmp_path):
    assert "esslocal extract DATASET" in run_cli("train", "--work", tmp_path, status=1).stderr
    run_cli("extract", drawn, "--work", tmp_path, *build_config_options(), "--jobs", 1)
    for stage in ("codebook", "train", "localize"):
        assert f"run `esslocal {stage} " in run_cli("evaluate", "--work", tmp_path, status=1).stderr
        run_cli(stage, "--work", tmp_path, "--jobs", 1)
    assert read_result_files(tmp_path) == read_result_files(finished)
    assert parse_metrics(run_cli("evaluate", "--work", tmp_path, "--json"))["mean"]["ap"] > 0.8


def test_current_stages_are_skipped_and_stale_stages_log_the_reason(work):
    assert not list_run_stages(run_cli("run", "--work", work))
    assert (
        "since localizer.C changed"
        in run_cli("train", "--work", work, "--set", "localizer.C=5", "--jobs", 1).stderr
    )
    assert "localize  stale: localizer.C changed" in run_cli("status", "--work", work).stdout
    assert list_run_stages(run_cli("run", "--work", work, "--jobs", 1)) == ["localize"]
    assert json.loads(run_cli("info", work / "model.npz").stdout)["config"]["localizer"]["C"] == 5


@pytest.mark.parametrize(
    "invalid_options",
    [
        ["--set", "localizer.c=1"],
        ["--classes", "unicorn"],
        ["--test-split", "train"],
        ["--config", "x"],
    ],
)
def test_an_invalid_option_gives_one_line_and_is_not_saved(work, invalid_options):
    assert len(run_cli("run", "--work", work, *invalid_options, status=1).stderr.splitlines()) == 1
    assert not list_run_stages(run_cli("run", "--work", work))


def test_a_moved_dataset_keeps_the_stages_current(data, work):
    assert not list_run_stages(run_pipeline(data, work))
    moved = data.rename(data.with_name("moved"))
    assert "dataset no longer exists" in run_cli("train", "--work", work, status=1).stderr
    assert not list_run_stages(run_cli("run", moved, "--work", work))


def test_changed_annotations_and_images_make_stages_stale(data, work):
    dataset = open_dataset(data)
    xml_path = data / "Annotations" / f"{dataset.read('train')[0].id}.xml"
    xml_path.write_text(re.sub(r"<xmin>\d+", "<xmin>2", xml_path.read_text()))
    assert list_run_stages(run_pipeline(data, work)) == ["codebook", "train", "localize"]
    shutil.copyfile(*(annotation.image for annotation in dataset.read("val")[:2]))
    assert "the test images changed" in run_cli("evaluate", "--work", work, status=1).stderr
    assert list_run_stages(run_pipeline(data, work)) == ["extract", "localize"]


@pytest.mark.parametrize(
    "stage", ["extract", "codebook", "train", "localize", "model.npz", "results/*"]
)
@pytest.mark.parametrize(
    "damage", [lambda content: content[:-9], lambda content: content[:20] + b"123" + content[23:]]
)
def test_a_damaged_file_is_regenerated(finished, work, stage, damage):
    stages = json.loads((work / "esslocal.json").read_text())["stages"]
    path = next(work.glob(f"cache/{stages[stage]['artifacts'][0]}" if stage in stages else stage))
    path.write_bytes(damage(path.read_bytes()))
    assert list_run_stages(run_cli("run", "--work", work, "--jobs", 1))
    assert read_result_files(work) == read_result_files(finished)


def test_features_are_extracted_only_for_a_new_image(data, work, monkeypatch):
    annotation = open_dataset(data).read("train")[0]
    Image.open(annotation.image).rotate(180).save(annotation.image.with_stem("!new"))
    shutil.copy(data / f"Annotations/{annotation.id}.xml", data / "Annotations/!new.xml")
    with (data / "ImageSets/Main/train.txt").open("a") as split_file:
        split_file.write("\n!new\n")
    compute_descriptors = Mock(wraps=descriptors.compute_descriptors)
    monkeypatch.setattr(descriptors, "compute_descriptors", compute_descriptors)
    assert len(list_run_stages(run_pipeline(data, work))) == 4
    assert compute_descriptors.call_count == 1


def test_status_as_json_lists_the_images_in_use(drawn, finished):
    status = json.loads(run_cli("status", "--work", finished, "--json").stdout)
    for key, split in ("train", "train"), ("test", "val"):
        expected = [annotation.image for annotation in open_dataset(drawn).read(split)]
        assert [drawn / path for path in status[key]] == expected
    assert all(stage["current"] for stage in status["stages"].values())


def test_a_class_with_test_objects_but_no_training_scores_zero(data, work):
    xml_path = data / "Annotations" / f"{open_dataset(data).read('val')[0].id}.xml"
    xml_path.write_text(re.sub("<name>.*?</name>", "<name>unknown</name>", xml_path.read_text()))
    assert parse_metrics(run_pipeline(data, work))["classes"]["unknown"]["ap"] == 0
    assert list(
        parse_metrics(run_pipeline(data, work, extra=["--classes", "dice"]))["classes"]
    ) == ["dice"]


def test_an_unreadable_image_is_reported_and_its_objects_are_false_negatives(
    data, finished, tmp_path
):
    dataset = open_dataset(data)
    truncated_image = dataset.read("val")[0].image
    truncated_image.write_bytes(truncated_image.read_bytes()[:900])
    for _ in range(2):
        result = run_pipeline(data, tmp_path / "work", status=1)
        assert f"skipped {truncated_image}" in result.stderr
    assert (
        parse_metrics(result)["mean"]["total_recall"]
        < parse_metrics(run_cli("evaluate", "--work", finished, "--json"))["mean"]["total_recall"]
    )
    dataset.read("train")[0].image.write_bytes(b"")
    assert "skipped 2 unreadable" in run_pipeline(data, tmp_path / "work", status=1).stderr


@pytest.mark.parametrize("config", ["paper", "talk", "classic"])
def test_one_class_in_every_image(data, tmp_path, config):
    for xml_path in data.glob("Annotations/*"):
        text = re.sub("<name>.*?</name>", "<name>../a thing</name>", xml_path.read_text())
        if text.count("<object>") == 1:
            xml_path.write_text(text)
        else:
            xml_path.unlink()
    assert (
        parse_metrics(run_pipeline(data, tmp_path / "work", config=config))["classes"][
            "../a thing"
        ]["ap"]
        > 0.25
    )


def test_an_image_that_was_resized_after_labelling_is_reported(data, work):
    annotation = open_dataset(data).read("val")[0]
    Image.open(annotation.image).reduce(2).save(annotation.image)
    assert f"scaled to fit: 1 image: {annotation.id}" in run_pipeline(data, work).stderr


def test_test_images_need_no_annotations(data, finished, tmp_path):
    for annotation in open_dataset(data).read("val"):
        (data / "Annotations" / f"{annotation.id}.xml").unlink()
    assert "nothing to score" in run_pipeline(data, tmp_path / "work").stderr
    assert read_result_files(tmp_path / "work") == read_result_files(finished)


def test_results_directory_keeps_only_current_results_and_user_files(drawn, work):
    (work / "results/notes.md").write_text("mine")
    label = open_dataset(drawn).read("train")[0].labels[0]
    run_pipeline(drawn, work, extra=["--classes", label.upper()])
    assert list(read_result_files(work)) == [f"comp3_det_val_{label}.txt"]
    run_pipeline(drawn, work, extra=["--test-split", "none"])
    assert [path.name for path in work.glob("results/*")] == ["notes.md"]


@pytest.mark.parametrize("name", ["model.npz", "esslocal.json", "results/FIRST"])
def test_a_users_file_is_never_replaced(drawn, finished, tmp_path, name):
    user_file = tmp_path / name.replace("FIRST", min(read_result_files(finished)))
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text("mine")
    assert str(user_file) in run_pipeline(drawn, tmp_path, status=1).stderr
    assert user_file.read_text() == "mine"


def test_two_runs_do_not_share_a_work_directory(work):
    with lock_work_directory(work):
        assert "another run" in run_cli("train", "--work", work, status=1).stderr


def test_a_newer_work_directory_format_is_rejected(work):
    (work / "esslocal.json").write_text('{"format": 99}')
    assert "upgrade esslocal" in run_cli("status", "--work", work, status=1).stderr


def test_runs_share_a_cache_and_pruning_keeps_what_they_use(drawn, tmp_path):
    cache = tmp_path / "cache"
    run_pipeline(drawn, tmp_path / "a", extra=["--cache", cache])
    (cache / "mine.txt").write_text("mine")
    shared_shards, expected_entries = set(cache.glob("images-*/*")), set(cache.iterdir())
    run_pipeline(drawn, tmp_path / "b", "localizer.C=1", extra=["--cache", cache])
    assert len(set(cache.glob("images-*/*")) - shared_shards) == 1  # The detections.
    assert "deleted 0 " in run_cli("prune", cache).stdout
    shutil.rmtree(tmp_path / "b")
    run_cli("prune", tmp_path / "a")
    assert set(cache.iterdir()) == expected_entries


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_an_image_that_changes_during_a_run_does_not_corrupt_the_cache(
    data, finished, tmp_path, monkeypatch, change
):
    image = open_dataset(data).read("train")[0].image
    content, compute_shard = image.read_bytes(), cache_module._compute_shard

    def compute_shard_after_change(*arguments):
        if change == "edited":
            image.write_bytes(b"other")
        else:
            image.unlink()
        return compute_shard(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_compute_shard", compute_shard_after_change)
        assert str(image) in run_pipeline(data, tmp_path / "work", status=1).stderr
    image.write_bytes(content)
    run_pipeline(data, tmp_path / "work")
    assert read_result_files(tmp_path / "work") == read_result_files(finished)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("data.longest=4096", "524,288 points"), ("features.gradients.words=2000", "1,048,576")],
)
def test_settings_over_a_limit_are_rejected_before_extraction(drawn, tmp_path, setting, message):
    assert message in run_pipeline(drawn, tmp_path, setting, config="classic", status=1).stderr
    assert not list(tmp_path.glob("cache/images-*"))
