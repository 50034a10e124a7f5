"""Functions that return score maps, and the class selection and calibration of every classifier."""

import numpy as np
import pytest
from sklearn.svm import LinearSVC

import esslocal
from esslocal.detectors.classifier.class_selection import select_classes
from esslocal.utils.errors import InputError

TEST_IMAGE = np.zeros((40, 60, 3), np.uint8)
TEST_IMAGE[4:20, 4:24, 0] = TEST_IMAGE[24:36, 40:56, 0] = TEST_IMAGE[8:16, 32:40, 1] = 255
OUTPUT_LABELS = ["tabby, tabby cat", "tiger cat", "crane", "crane, wading bird"]


def compute_probabilities(rgb):
    return rgb[::4, ::4, :2].transpose(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("function", "classes"),
    [
        (compute_probabilities, ["red", "green"]),
        (lambda rgb: 9 * compute_probabilities(rgb)[None], {"red": 0, "green": [1]}),
        (lambda rgb: {"red": rgb[..., 0] - 99.0, "green": rgb[..., 1] - 99.0}, None),
    ],
)
def test_each_object_is_found_in_the_pixels_of_the_image(function, classes):
    model = esslocal.from_classifier(function, classes)
    assert [(detection.label, detection.box) for detection in model.localize(TEST_IMAGE)] == [
        ("red", (4, 4, 24, 20)),
        ("red", (40, 24, 56, 36)),
        ("green", (32, 8, 40, 16)),
    ]
    assert not len(model.localize(0 * TEST_IMAGE))
    x, y, weights = model.evidence(TEST_IMAGE, "green")
    assert (x[weights > 0].mean(), y[weights > 0].mean()) == (36, 12)


def test_a_few_boxes_calibrate_the_offset_and_the_threshold():
    """Each object has a bright margin, and each image has a smaller distractor."""
    images, boxes = np.zeros((4, 40, 60), np.uint8), []
    for index, image in enumerate(images):
        image[2:30, 2 + index : 34 + index], image[30:38, 48:58] = 160, 255
        image[8:24, 10 + index : 26 + index] = 255
        boxes.append([(10 + index, 8, 26 + index, 24)])

    def compute_brightness(rgb):
        return rgb[..., 0] / 255

    assert (
        esslocal.evaluate(esslocal.from_classifier(compute_brightness), images, boxes).mean.ap == 0
    )
    model = esslocal.from_classifier(compute_brightness, images=images[:3], boxes=boxes[:3])
    assert [detection.box for detection in model.localize(images[3])] == boxes[3]
    assert len(model.localize(images[3], -np.inf)) == 2


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, {"tabby": [0], "tiger cat": [1], "crane (2)": [2], "crane (3)": [3]}),
        (["Tabby_Cat", 1, "wading bird"], {"Tabby_Cat": [0], "tiger cat": [1], "wading bird": [3]}),
        ({"cat": ["tabby", 1], "bird": "3"}, {"cat": [0, 1], "bird": [3]}),
        (list("abcd"), {"a": [0], "b": [1], "c": [2], "d": [3]}),
    ],
)
def test_classes_select_group_or_rename_the_outputs(classes, expected):
    assert select_classes(classes, OUTPUT_LABELS) == expected


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("crane", r"ambiguous; choose from crane \(2\), crane \(3\)"),
        ("tabbie", "no class 'tabbie'.*'tabby'"),
        (["tabby", "b", "c", "d"], "no class 'b'"),
        ([4], "index below 4"),
        (["tabby", "tabby"], "distinct"),
        ([], "at least one"),
    ],
)
def test_an_invalid_class_is_rejected(classes, message):
    with pytest.raises(InputError, match=message):
        select_classes(classes, OUTPUT_LABELS)


@pytest.mark.parametrize(
    ("classifier", "options", "message"),
    [
        (3, {}, "classifier must be a PyTorch module"),
        (lambda rgb: rgb, {}, r"shape \(classes, rows, columns\)"),
        (lambda rgb: [0.2, 0.8], {}, r"got float64 of shape \(2,\)"),
        (lambda rgb: rgb[..., 0] * np.nan, {}, "NaN"),
        (compute_probabilities, {"codebook": 1}, "codebook is not an option"),
        (compute_probabilities, {"offset": "high"}, "offset must be"),
        (compute_probabilities, {"images": [TEST_IMAGE]}, "both images and boxes"),
        (compute_probabilities, {"images": [TEST_IMAGE], "boxes": [[(1, 1, 9, 9)]]}, "need labels"),
        (LinearSVC(), {}, "needs describe"),
        (LinearSVC(), {"describe": print}, "not fitted"),
    ],
)
def test_invalid_arguments_are_rejected(classifier, options, message):
    with pytest.raises(InputError, match=message):
        esslocal.from_classifier(classifier, **options)
