"""The images to which the frames of CVAT's tracks belong."""

import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import write_file, write_image


def make_metadata(frames, mode):
    return (
        f"<size>{len(frames)}</size><mode>{mode}</mode><start_frame>{frames[0]}</start_frame>"
        f"<stop_frame>{frames[-1]}</stop_frame><frame_filter>step={frames.step}</frame_filter>"
    )


def read_frame_numbers(root, stems, frames, header, attributes=""):
    """Write a track whose left edge is its frame number, and return that for each labelled stem."""
    format_box = '<box frame="{0}" outside="0" xtl="{0}" ytl="0" xbr="90" ybr="9"/>'.format
    track = f'<track label="cat" {attributes}>{"".join(map(format_box, frames))}</track>'
    write_file(root / "annotations.xml", f"<annotations>{header}{track}</annotations>")
    for stem in stems:
        write_image(root / f"images/{stem}.png")
    return {image.id: image.boxes[:, 0].tolist() for image in open_dataset(root).read("all")}


@pytest.mark.parametrize(
    ("mode", "frames", "stems", "expected_stems"),
    [
        ("interpolation", range(0, 7, 3), range(9), [0, 3, 6]),
        ("interpolation", range(2, 9, 3), range(12), [2, 5, 8]),
        ("interpolation", range(2, 9, 3), [2, 5, 8], [2, 5, 8]),
        ("interpolation", range(0, 7, 3), [0, 1, 2], [0, 1, 2]),
        ("interpolation", range(3), [1, 2, 3], [1, 2, 3]),
        ("annotation", range(3), [0, 2, 5], [0, 2, 5]),
        ("annotation", range(3), ["b", "c", "a"], ["a", "b", "c"]),
        ("annotation", range(1, 4, 2), "abcde", ["b", "d"]),
        ("annotation", range(2, 4), "cd", ["c", "d"]),
    ],
)
def test_tracks_go_to_the_frames_of_their_task(tmp_path, mode, frames, stems, expected_stems):
    header = f"<meta><task>{make_metadata(frames, mode)}</task></meta>"
    expected = {str(stem): [frame] for stem, frame in zip(expected_stems, frames, strict=True)}
    assert read_frame_numbers(tmp_path, stems, frames, header) == expected


@pytest.mark.parametrize(
    ("mode", "frames", "stems", "message"),
    [
        ("annotation", range(3), ["a1", "a2", "a10"], "lexicographically or naturally"),
        ("annotation", range(3), "abcd", "4 images for frames 0 to 2"),
        ("interpolation", range(2, 9, 3), range(1, 13), "counts frames from 0"),
    ],
)
def test_an_ambiguous_order_is_rejected(tmp_path, mode, frames, stems, message):
    header = f"<meta><task>{make_metadata(frames, mode)}</task></meta>"
    with pytest.raises(InputError, match=message):
        read_frame_numbers(tmp_path, stems, frames, header)


def test_tracks_use_the_ids_of_listed_images(tmp_path):
    header = '<image id="0" name="1.png"/><image id="1" name="0.png"/>'
    assert read_frame_numbers(tmp_path, "01", range(2), header) == {"1": [0], "0": [1]}


def test_a_later_task_of_a_project_is_rejected(tmp_path):
    metadata = make_metadata(range(0, 4, 2), "interpolation")
    tasks = "".join(f"<task><id>{task_id}</id>{metadata}</task>" for task_id in (7, 8))
    header = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    with pytest.raises(InputError, match="export each task separately"):
        read_frame_numbers(tmp_path, [0, 2, 4, 6], [4, 6], header, 'task_id="8"')
