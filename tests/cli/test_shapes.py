import csv
import json

import numpy as np
import pytest

import esslocal
from tests.commands import run_cli


@pytest.fixture
def localize(drawn, finished):
    image, model = min(drawn.glob("JPEGImages/*")), finished / "model.npz"
    return lambda *arguments, **options: run_cli(
        "localize", "--model", model, image, *arguments, **options
    )


@pytest.mark.parametrize(
    ("shape", "keys"),
    [("circle", {"radius"}), ("ellipse", {"radii", "angle"}), ("rotated", {"size", "angle"})],
)
def test_json_rows_add_the_shape_and_keep_the_other_fields(localize, shape, keys):
    box_rows = json.loads(localize("--format", "json").stdout)
    shape_rows = json.loads(localize("--format", "json", "--shape", shape).stdout)
    assert box_rows
    for box_row, shape_row in zip(box_rows, shape_rows, strict=True):
        assert box_row.items() <= shape_row.items()
        assert shape_row.keys() - box_row.keys() == {"shape", "centre", *keys}


def test_every_format_gives_the_shape_of_the_python_api(localize, drawn, finished, tmp_path):
    model, image = esslocal.load_model(finished / "model.npz"), min(drawn.glob("JPEGImages/*"))
    shape = model.with_shapes(image, model.localize(image), "rotated").shapes[0]

    for _ in range(2):  # The second run recognizes the file as its own output.
        localize("--shape", "rotated", "-o", tmp_path / "a.csv", "--draw", tmp_path / "drawn")
    row = next(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    cells = [float(row[key]) for key in ("centre_x", "centre_y", "width", "height", "angle")]
    assert cells == [*shape.centre, *shape.size, shape.angle]
    run_cli("evaluate", "--dataset", drawn, "--split", "train", "--results", tmp_path / "a.csv")

    localize("--shape", "rotated", "--format", "yolo", "-o", tmp_path / "yolo")
    corners = np.loadtxt(tmp_path / "yolo" / f"{image.stem}.txt", ndmin=2)[0, 1:].reshape(4, 2)
    assert corners * (256, 192) == pytest.approx(shape.outline().clip(0, (256, 192)), abs=0.01)

    coco = json.loads(localize("--shape", "rotated", "--format", "coco").stdout)
    assert coco[0]["segmentation"][0] == pytest.approx(shape.outline().ravel(), abs=0.01)
    localize("--shape", "rotated", "--format", "labelme", "-o", tmp_path / "labelme")
    labelme = json.loads((tmp_path / "labelme" / f"{image.stem}.json").read_text())
    assert np.array(labelme["shapes"][0]["points"]) == pytest.approx(shape.outline(), abs=0.01)


def test_a_mask_is_read_from_a_file(localize, tmp_path):
    np.save(tmp_path / "mask.npy", [[1, 0], [1, 1]])
    result = localize("--shape", "mask", "--mask", tmp_path / "mask.npy", "--format", "json")
    assert {row["shape"] for row in json.loads(result.stdout)} == {"mask"}


@pytest.mark.parametrize("arguments", [["mask"], ["circle", "--format", "voc"]])
def test_a_shape_that_cannot_be_output_is_a_usage_error(localize, arguments):
    assert "shape" in localize("--shape", *arguments, status=2).stderr
