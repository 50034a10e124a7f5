"""Results in an annotation format are rejected where they would be read as labels."""

from pathlib import Path

import pytest

from esslocal import load_model
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.drafts.output_guard import check_results_output
from esslocal.utils.errors import InputError
from tests.commands import run_cli
from tests.formats.samples import make_voc_xml, write_file, write_image


@pytest.fixture(autouse=True)
def directories(tmp_path, monkeypatch):
    """Unlabelled `photos/` and `set/images/`, and a partly labelled `voc/`."""
    monkeypatch.chdir(tmp_path)
    for name in "photos/a", "set/images/train/a", "voc/JPEGImages/a", "voc/JPEGImages/b", "a":
        write_image(tmp_path / f"{name}.png")
    write_file(tmp_path / "voc/Annotations/b.xml", make_voc_xml([]))


@pytest.mark.parametrize(
    ("image", "format_name", "output"),
    [
        ("photos/a.png", "voc", "photos"),
        ("photos/a.png", "labelme", "photos/predictions"),
        ("photos/a.png", "coco-dataset", "photos/results.json"),
        ("a.png", "yolo", "."),
        ("set/images/train/a.png", "yolo", "set/labels/train"),
        ("voc/JPEGImages/a.png", "voc", "voc/Annotations"),
        ("voc/JPEGImages/a.png", "voc", "voc/results"),
        ("voc/JPEGImages/b.png", "coco-dataset", "voc/results/boxes.json"),
    ],
)
def test_results_that_would_be_labels_are_rejected(image, format_name, output):
    with pytest.raises(InputError, match="esslocal prelabel"):
        check_results_output(Path(output), format_name, [Path(image)])


@pytest.mark.parametrize(
    ("image", "format_name", "output"),
    [
        ("photos/a.png", "voc", "results"),
        ("photos/a.png", "coco-dataset", "results.json"),
        ("photos/a.png", "json", "photos/results.json"),
        ("a.png", "yolo", "results"),
        ("voc/JPEGImages/a.png", "voc", "results"),
        ("voc/JPEGImages/b.png", "voc", "voc/results"),
    ],
)
def test_separate_results_are_allowed(image, format_name, output):
    check_results_output(Path(output), format_name, [Path(image)])


def test_localize_writes_only_to_a_separate_directory(finished):
    command = "localize", "--model", finished / "model.npz", "photos", "--jobs", 1, "--format"
    assert "prelabel" in run_cli(*command, "yolo", "--scores", "-o", "photos", status=1).stderr
    assert [path.name for path in Path("photos").iterdir()] == ["a.png"]
    for _ in range(2):
        run_cli(*command, "coco-dataset", "-o", "results.json")
    run_cli(*command, "voc", "-o", "results")
    assert Path("results/a.xml").is_file()


def test_results_beside_the_images_are_drafts_in_the_directorys_class_order(drawn, finished):
    Path("new").mkdir()
    image = min(drawn.glob("JPEGImages/*")).copy_into("new")
    model = load_model(finished / "model.npz")
    class_order = model.classes[::-1]
    Path("new/classes.txt").write_text("\n".join(class_order))
    options = "--format", "yolo", "-o", "new", "--jobs", 1
    result = run_cli("localize", "--model", finished / "model.npz", "new", *options)
    assert "1 draft written" in result.stderr
    lines = image.with_suffix(".txt").read_text().splitlines()
    labels = [class_order[int(line.split()[0])] for line in lines]
    assert labels
    assert sorted(labels) == sorted(model.localize(image).labels)
    assert [entry.draft for entry in open_dataset(Path("new")).source.entries] == [True]
