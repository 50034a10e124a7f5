import os
import subprocess
import sys
from pathlib import Path


def test_search_tests_pass_with_the_jit_disabled():
    """Catch out-of-bounds indices, which compiled kernels do not check but NumPy does."""
    options = "-q", "-x", "-p", "no:cacheprovider", "--ignore", __file__
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, Path(__file__).parent],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
