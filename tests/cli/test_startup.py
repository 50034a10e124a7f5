"""Ctrl-C while the command line is being imported."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import esslocal.__main__

INTERRUPTED_STARTUP = """
import runpy, signal, sys

def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == sys.argv[1]:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt_import)
runpy.run_module("esslocal", run_name="__main__")
"""


@pytest.mark.parametrize("module_name", ["esslocal.utils.process", "click"])
def test_an_interrupted_import_gives_no_traceback(module_name):
    command = [sys.executable, "-c", INTERRUPTED_STARTUP, module_name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "\nAborted!\n")


def test_the_script_has_the_same_entry_point_as_the_module():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["scripts"]["esslocal"]) is esslocal.__main__.main
