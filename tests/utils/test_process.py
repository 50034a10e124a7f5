import subprocess
import sys

import pytest

SWALLOWED_INTERRUPT_SCRIPT = """
import ctypes, signal, time
from esslocal.cli import main

@main.command()
def swallow():
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
    {}
    print("continued")

signal.signal(signal.SIGINT, signal.default_int_handler)
main(["swallow"])
"""


@pytest.mark.parametrize("next_statement", ["time.sleep(30)", "raise RuntimeError"])
def test_ctrl_c_inside_a_callback_from_c_still_ends_the_command(next_statement):
    command = [sys.executable, "-c", SWALLOWED_INTERRUPT_SCRIPT.format(next_statement)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.strip() in ("", "Aborted!")


def test_a_process_that_trained_a_network_exits_with_empty_stderr():
    pytest.importorskip("torch", reason="needs the deep extra")
    code = (
        "from esslocal.utils.process import reduce_garbage_collection as reduce; reduce(); "
        "import torch; torch.optim.AdamW([torch.zeros(1, requires_grad=True)])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
