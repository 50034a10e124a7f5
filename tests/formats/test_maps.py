import numpy as np
import pytest

from esslocal.formats.search_inputs.maps import read_map
from esslocal.utils.errors import InputError
from tests.formats.samples import write_file


def test_map_is_read_in_native_byte_order(tmp_path):
    np.save(tmp_path / "m.npy", np.array([[1, -np.inf], [3, 4]], ">f4", order="F"))
    scores = read_map(tmp_path / "m.npy")
    assert (scores.tolist(), scores.dtype) == ([[1, -np.inf], [3, 4]], np.float32)


@pytest.mark.parametrize(
    "array", [np.array([[{}]]), np.zeros(3), np.zeros((0, 3)), np.ones((2, 2), complex)]
)
def test_invalid_dtype_or_shape_is_rejected(tmp_path, array):
    np.save(tmp_path / "m.npy", array)
    with pytest.raises(InputError, match=r"m\.npy"):
        read_map(tmp_path / "m.npy")


def test_oversized_or_truncated_map_is_rejected(tmp_path):
    path = tmp_path / "m.npy"
    np.lib.format.open_memmap(path, "w+", np.int8, (10_001, 10_000))
    with pytest.raises(InputError, match="limit"):
        read_map(path)
    with path.open("rb") as file, pytest.raises(InputError, match="not a complete"):
        read_map(write_file(tmp_path / "short.npy", file.read(999)))
