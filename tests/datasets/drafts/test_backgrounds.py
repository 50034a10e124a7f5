"""Drafting leaves a YOLO dataset's backgrounds in training, and still drafts unfinished splits."""

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.inference.drafts import Drafts
from tests.formats.samples import write_file, write_image
from tests.inference.test_draft_identity import CAT_OBJECT, make_row


@pytest.mark.parametrize(
    ("labelled_count", "empty_images", "expected_draft_count"),
    [(5, "auto", 0), (4, "auto", 0), (3, "auto", 3), (1, "background", 0), (5, "unlabelled", 1)],
)
def test_backgrounds_are_not_drafted(tmp_path, labelled_count, empty_images, expected_draft_count):
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat]\n")
    images = [write_image(tmp_path / f"images/train/{index}.png", index) for index in range(6)]
    for index in range(labelled_count):
        write_file(tmp_path / f"labels/train/{index}.txt", "0 .5 .5 .2 .2\n")
    validation_image = write_image(tmp_path / "images/val/new.png", 9)

    rows = [make_row(image, [CAT_OBJECT]) for image in (*images, validation_image)]
    drafted_images = Drafts(tmp_path, empty_images=empty_images).write(rows, ["cat"], {})
    assert drafted_images == [*images[6 - expected_draft_count :], validation_image]
    assert len(open_dataset(tmp_path).read("train")) == 6 - expected_draft_count
