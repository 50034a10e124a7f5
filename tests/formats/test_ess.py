import numpy as np
import pytest

from esslocal.formats.search_inputs.ess import format_box, read_points, read_weights
from esslocal.utils.errors import InputError
from tests.formats.samples import write_file


def test_points_and_weights_accept_comments_commas_and_bom(tmp_path):
    points = read_points(write_file(tmp_path / "p", "\ufeff# x y word\r\n1 2 3\r\n\r\n4.9,\t5, 6"))
    assert [column.tolist() for column in points] == [[1, 4], [2, 5], [3, 6]]
    assert [len(column) for column in read_points(write_file(tmp_path / "p", ""))] == [0, 0, 0]
    assert read_weights(write_file(tmp_path / "w", "0.\r\n-1e-2\n\n-inf")).tolist() == [
        0,
        -0.01,
        -np.inf,
    ]


@pytest.mark.parametrize(
    "line", ["1 2", "1 2 3 4", "1 -2 3", "1 2 3.5", "1 2 x", "1e99 2 3", "1,5 2"]
)
def test_invalid_point_reports_its_line(tmp_path, line):
    with pytest.raises(InputError, match="p, line 3"):
        read_points(write_file(tmp_path / "p", f"1 2 3\n\n{line}\n4 5 6"))


@pytest.mark.parametrize("line", ["0,5", "nan", "inf", "1 2"])
def test_invalid_weight_reports_its_line(tmp_path, line):
    with pytest.raises(InputError, match="w, line 2"):
        read_weights(write_file(tmp_path / "w", f"1\n{line}"))


def test_box_line_is_inclusive():
    assert format_box(10978.8779297, (89, 117, 259, 210)) == "10978.8779297 89 117 258 209"


def test_invalid_line_after_the_first_block_reports_its_line(tmp_path):
    with pytest.raises(InputError, match="p, line 9002"):
        read_points(write_file(tmp_path / "p", "# x y word\n" + "1 2 3\n" * 9000 + "1 2\n"))
