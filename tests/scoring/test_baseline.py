from esslocal.boxes import Detections
from esslocal.scoring.baseline import central_boxes


def test_each_image_and_class_keeps_its_top_score():
    detections = Detections.of(
        ["cat", "cat", "dog", "cat"], [1, 3, 2, 0], [0, 0, 1, 1] * 4, list("aaab")
    )
    assert list(central_boxes(detections, {"a": (500, 300), "b": (10, 20)})) == [
        ("cat", 3, (50, 30, 450, 270), "a"),
        ("dog", 2, (50, 30, 450, 270), "a"),
        ("cat", 0, (1, 2, 9, 18), "b"),
    ]
    assert not central_boxes(Detections.concatenate([]), {})
