"""`Detections` in a notebook: indexing, conversions and plots."""

import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import esslocal
from esslocal import Detections, InputError

BOXES = [(0, 0, 10, 10), (20, 5, 40, 25), (50, 30, 60, 50)]


@pytest.fixture
def detections():
    return Detections.of(["dog", "<b>cat", "dog"], [0.9, 0.5, 0.2], BOXES)


@pytest.mark.parametrize(
    ("index", "expected_rows"),
    [
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, -3], [2, 0]),
        ([], []),
        ([True, False, True], [0, 2]),
        (np.array([False, True, False]), [1]),
        (np.array([1], np.uint8), [1]),
    ],
)
def test_an_index_selects_rows(detections, index, expected_rows):
    assert list(detections[index]) == [list(detections)[row] for row in expected_rows]


def test_an_integer_gives_one_detection(detections):
    assert detections[-1] == detections[np.int64(2)] == ("dog", 0.2, BOXES[2], "")
    with pytest.raises(IndexError, match="index 3 is out of range for 3 rows"):
        detections[3]


@pytest.mark.parametrize("index", ["dog", 0.5, None, True, (0, 1), [True], [[0]], [0, [1]], [5]])
def test_an_invalid_index_is_rejected(detections, index):
    with pytest.raises(InputError):
        detections[index]


def test_inconsistent_columns_and_other_types_are_rejected(detections):
    with pytest.raises(InputError, match="n scores"):
        Detections.of("dog", [1], BOXES)
    with pytest.raises(InputError, match="tables"):
        Detections.concatenate(detections)


def test_a_table_has_the_csv_columns_and_shares_no_memory(detections):
    table = detections.to_dict()
    assert [*table] == ["image", "class", "score", "left", "top", "right", "bottom"]
    table["left"][:] = -1
    assert detections.to_pandas()["left"].tolist() == [0, 20, 50]
    assert detections[:0].to_pandas().shape == (0, 7)


def test_supervision_gets_boxes_scores_and_class_ids(detections):
    converted = detections.to_supervision(["ant", "dog", "<b>cat"])
    assert converted.xyxy.tolist() == [*map(list, BOXES)]
    assert converted.confidence.tolist() == [0.9, 0.5, 0.2]
    assert converted.class_id.tolist() == [1, 2, 1]
    assert converted["class_name"].tolist() == detections.labels.tolist()
    assert not len(detections[:0].to_supervision())
    with pytest.raises(InputError, match="lacks '<b>cat'"):
        detections.to_supervision(["dog"])


def test_a_missing_package_is_named(detections, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match="pip install pandas"):
        detections.to_pandas()


def test_labels_are_escaped_in_html(detections):
    assert "&lt;b&gt;cat" in detections._repr_html_()
    assert "<img" not in detections._repr_html_()
    assert repr(detections).startswith("3 detections\n")


def test_plot_draws_on_a_given_image_without_modifying_it(detections):
    image = np.zeros((300, 400, 3), np.uint8)
    assert np.asarray(detections.plot(image)).any()
    assert not image.any()
    with pytest.raises(InputError, match=r"plot\(image\)"):
        detections.plot()


def test_a_result_plots_its_own_image_after_the_array_is_reused(finished, drawn):
    model, path = esslocal.load_model(finished / "model.npz"), drawn / "JPEGImages/000021.jpg"
    expected = np.asarray(model.localize(path)[:1].plot(), float)
    from_array = model.localize(rgb := np.array(Image.open(path)))
    rgb[:] = 0
    actual = np.asarray(pickle.loads(pickle.dumps(from_array[:1])).plot())
    assert abs(actual - expected).mean() < 5
    assert from_array[:1].to_supervision().class_id == [model.classes.index(from_array[0].label)]


def test_dir_lists_the_api():
    assert {"train", "load_dataset", "load_results", "search"} <= set(dir(esslocal))
    assert not {"os", "importlib", "Any"} & set(dir(esslocal))
    assert set(esslocal.__all__) <= set(dir(esslocal))
