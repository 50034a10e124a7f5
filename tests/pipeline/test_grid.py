import numpy as np
import pytest

from esslocal.pipeline.grid import expand_grid, parse_grid, to_grid
from esslocal.pipeline.workdir import WorkDir
from esslocal.utils.errors import InputError


@pytest.fixture
def options(tmp_path):
    (work := WorkDir(tmp_path)).resolve_config("paper", ())
    return work.state.options


def test_commas_in_brackets_and_quotes_belong_to_the_value():
    assert parse_grid(["a=[1,2], [3]", "b='x,y',z", "a=[]"]) == {
        "a": ["[1,2]", "[3]", "[]"],
        "b": ["'x,y'", "z"],
    }
    assert to_grid({"a": np.arange(2), "b": [True, "x", (1, 2)]}) == {
        "a": ["0", "1"],
        "b": ["true", "x", "[1, 2]"],
    }


@pytest.mark.parametrize("argument", ["a", "a=", "=1", "a=1,,2", "a=[1,2"])
def test_a_malformed_grid_is_rejected(argument):
    with pytest.raises(InputError, match="KEY=V1,V2"):
        parse_grid([argument])


def test_equal_inactive_and_invalid_combinations_add_no_variant(options):
    grid = {"ranker.by": ["box", "network"], "refiner.steps": ["10", "20", "0x14", "-1"]}
    variants, errors = expand_grid(grid, options)
    assert [variant.overrides for variant in variants] == [
        ["ranker.by=box"],
        ["ranker.by=network", "refiner.steps=10"],
        ["ranker.by=network", "refiner.steps=20"],
    ]
    assert len(errors) == 2


@pytest.mark.parametrize(
    ("key", "message"), [("localizer.c", "unknown setting"), ("refiner.steps", "used only with")]
)
def test_a_key_with_no_effect_is_rejected(options, key, message):
    with pytest.raises(InputError, match=message):
        expand_grid({key: ["1", "2"]}, options)
