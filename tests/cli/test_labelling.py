"""The commands of the labelling loop: check, prelabel, localize and evaluate."""

import json
import shutil

from PIL import Image

from tests.commands import run_cli
from tests.formats.samples import write_dataset, write_file


def test_drafts_are_excluded_until_accepted(data, finished, tmp_path):
    directory = tmp_path / "photos"
    shutil.copytree(data / "JPEGImages", directory)
    for path in sorted((data / "Annotations").iterdir())[4:]:
        shutil.copy(path, directory)
    model_options = ["--model", finished / "model.npz", "--jobs", 1]
    result = run_cli("prelabel", directory, *model_options, "--next", 3)
    assert "wrote voc drafts for 4 images" in result.stderr
    first_image, *other_images = result.stdout.splitlines()
    assert len(other_images) == 2
    assert "nobody has checked: 8" in run_cli("check", directory).stdout
    assert "accepted 1 draft" in run_cli("prelabel", directory, "--accept", first_image).stderr
    assert first_image not in run_cli("prelabel", directory, *model_options).stdout
    run_cli("prelabel", directory, status=2)


def test_output_replaces_a_user_file_only_with_force(drawn, finished, tmp_path):
    user_file, image = (
        write_file(tmp_path / "truth.json", "{}"),
        next((drawn / "JPEGImages").iterdir()),
    )
    command = ["localize", "--model", finished / "model.npz", "--jobs", 1, image, "-o", user_file]
    assert "--force" in run_cli(*command, status=1).stderr
    assert user_file.read_text() == "{}"
    run_cli(*command, "--force")
    assert isinstance(json.loads(user_file.read_text()), list)


def test_check_upscales_small_images_for_drawing(tmp_path):
    run_cli("check", write_dataset(tmp_path / "set", "yolo"), "--draw", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 4
    with Image.open(tmp_path / "out/my photo.v2.jpg") as image:
        assert image.width == round(97 * 32 / 9)


def test_a_non_voc_dataset_defaults_to_the_ordinary_table(tmp_path):
    rows = "image,class,score,left,top,right,bottom\n002,dog,0.4,11,13,24,50\n002,dog,0.2,50,0,60,9"
    dataset, results = (
        write_dataset(tmp_path / "set", "yolo"),
        write_file(tmp_path / "results.csv", rows),
    )
    command = ["evaluate", "--dataset", dataset, "--results", results]
    result = run_cli(*command, "--min-score", 0.1)
    assert "dog 1 1.000 1.000 0.500 1.000 0.667 0.500" in " ".join(result.stdout.split())
    assert ("too small" in result.stderr, "total recall" in result.stdout) == (True, False)
    assert "total recall" in run_cli(*command, "--table", "voc").stdout
    metrics = json.loads(run_cli(*command, "--json").stdout)
    assert [metrics["mean"][key] for key in ("ap", "total_recall", "ap50", "f1")] == [0.5] * 4
    assert json.loads(run_cli(*command, "--json", "--classes", "DOG").stdout)["mean"]["ap"] == 1
