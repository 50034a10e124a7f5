"""ONNX Runtime's telemetry must be disabled before anything imports it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from esslocal.formats.model_onnx import require_runtime

FAKE_RUNTIME = """
import os
print(os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events(): pass
"""
"""A module that prints the setting as ONNX Runtime would read it on import."""


@pytest.mark.parametrize("inherited_value", [None, "0"])
@pytest.mark.parametrize(
    "code",
    [
        "from esslocal.formats.model_onnx import require_runtime; require_runtime()",
        "import esslocal; import onnxruntime",  # As when another library imports it.
    ],
)
def test_telemetry_is_disabled_before_onnxruntime_is_imported(tmp_path, code, inherited_value):
    (tmp_path / "onnxruntime.py").write_text(FAKE_RUNTIME)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    if inherited_value:
        environment["ORT_DISABLE_TELEMETRY"] = inherited_value
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["1"]


def test_telemetry_events_are_disabled_if_onnxruntime_was_imported_first(monkeypatch):
    calls = []
    runtime = SimpleNamespace(disable_telemetry_events=lambda: calls.append("disabled"))
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    require_runtime()
    assert calls == ["disabled"]
