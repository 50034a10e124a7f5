import shutil
from pathlib import Path

import pytest

from esslocal.formats.synthetic import draw_dataset
from tests.commands import run_pipeline


@pytest.fixture(autouse=True)
def isolate_user_cache(tmp_path_factory, monkeypatch):
    """Keep each test's dataset caches and search indexes out of the home directory."""
    directory = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_: directory)


@pytest.fixture(scope="session")
def shared():
    """The directory of external data next to the checkout."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the external data in ../shared")
    return directory


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """A small synthetic dataset, which tests must not modify."""
    directory = tmp_path_factory.mktemp("drawn")
    draw_dataset(directory, images=30)
    return directory


@pytest.fixture
def data(drawn, tmp_path):
    """A modifiable copy of the `drawn` dataset."""
    return shutil.copytree(drawn, tmp_path / "data")


@pytest.fixture(scope="session")
def finished(drawn, tmp_path_factory):
    """The work directory of a finished `paper` run on `drawn`, which tests must not modify."""
    directory = tmp_path_factory.mktemp("finished")
    run_pipeline(drawn, directory)
    return directory


@pytest.fixture
def work(finished, tmp_path):
    """A modifiable copy of the `finished` work directory."""
    return shutil.copytree(finished, tmp_path / "work")
