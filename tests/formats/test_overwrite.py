from pathlib import Path

import pytest

from esslocal.boxes import Detections
from esslocal.formats.results.writer import open_writer
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import UniquePathAllocator
from esslocal.utils.overwrite import InputOverwriteError, check_output, guard_output
from tests.formats.samples import IMAGE_SIZE, write_file


def write_results(format_name, path):
    with open_writer(format_name, path, ["dog"], {}) as write_detections:
        write_detections(Path("a.png"), IMAGE_SIZE, Detections.of("dog", [0.5], [[0, 1, 9, 20]]))


@pytest.mark.parametrize("format_name", ["csv", "json", "coco", "coco-dataset", "counts"])
def test_edited_results_are_not_replaced(tmp_path, format_name):
    write_results(format_name, path := tmp_path / "results")
    write_results(format_name, path)
    write_file(path, corrected := path.read_text().replace("dog", "cat"))
    with pytest.raises(InputError, match="--force"):
        write_results(format_name, path)
    assert path.read_text() == corrected


def test_input_is_not_replaced_by_force_or_through_a_symlink(tmp_path):
    (link := tmp_path / "link.jpg").symlink_to(image := write_file(tmp_path / "a.jpg", "pixels"))
    with pytest.raises(InputOverwriteError):
        check_output(link, True, [tmp_path / "absent.jpg", image])


def test_failed_forced_write_leaves_the_file_protected(tmp_path):
    path = write_file(tmp_path / "a.jpg", "pixels")
    with pytest.raises(KeyboardInterrupt), guard_output(path, force=True):
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="--force"):
        check_output(path)


def test_file_created_during_a_run_is_not_overwritten(tmp_path):
    allocator = UniquePathAllocator(tmp_path)
    write_file(tmp_path / "a.xml", "labels")
    assert allocator.allocate_path("a", ".xml").name == "a-2.xml"
