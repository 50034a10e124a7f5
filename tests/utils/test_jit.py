import errno
from pathlib import Path
from types import FunctionType

from filelock import FileLock, Timeout
from numba import config
from numba.core.caching import IndexDataCacheFile

from esslocal.search.max_subarray import best_box
from esslocal.utils import jit


def double_value(value):
    return 2 * value


def test_saving_machine_code_is_locked_and_a_full_disk_is_not_an_error(monkeypatch):
    compiled, events = jit.kernel(double_value), []

    def fail_to_save(*_):
        try:
            FileLock(f"{compiled.stats.cache_path}/lock").acquire(timeout=0)
        except Timeout:
            events.append("locked")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", fail_to_save)
    assert (compiled(21), events) == (42, ["locked"])


def test_an_edit_in_a_subpackage_changes_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    package, directories = tmp_path / "package", []
    (package / "core").mkdir(parents=True)
    for source in ("LIMIT = 1", "LIMIT = 2", "LIMIT = 1"):
        (package / "core/callee.py").write_text(source)
        directories.append(jit._create_cache_directory.__wrapped__(package))
    assert directories[0] == directories[2] != directories[1]


def test_the_cache_key_of_a_search_kernel_covers_the_whole_search_package():
    function = FunctionType(double_value.__code__, vars(best_box))
    assert jit._get_source_directory(function) == Path(best_box.__file__).parents[1]
    assert jit._get_source_directory(double_value) == Path(__file__).parent
