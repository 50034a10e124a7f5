"""Type aliases for arrays, boxes and sizes."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Box = tuple[int, int, int, int]
Size = tuple[int, int]
"""(width, height)"""
