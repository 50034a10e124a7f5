"""Failures of ONNX Runtime's CUDA provider, which is simulated beneath its Python wrapper."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from esslocal.formats.model_onnx import OnnxSession, add_metadata
from esslocal.utils.errors import InputError

onnx = pytest.importorskip("onnx", reason="needs the deep extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")

pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")


@pytest.fixture
def open_session(monkeypatch):
    """A function that opens an identity graph on a device, with the CUDA provider listed."""
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[1] x) => (float[1] y) {y = Identity(x)}'
    )
    content = add_metadata(model.SerializeToString(), {})
    return lambda device: OnnxSession(Path("model.onnx"), device, content)


def patch_initialization(monkeypatch, error):
    """Make the CUDA provider raise `error`, or if that is None, be dropped without one."""
    create_session = onnxruntime.InferenceSession._create_inference_session

    def create_cpu_session(session, providers, *_):
        session._fallback_providers = ["CPUExecutionProvider"]
        if error and "CUDA" in str(providers):
            raise error
        create_session(session, ["CPUExecutionProvider"], None)

    monkeypatch.setattr(
        onnxruntime.InferenceSession, "_create_inference_session", create_cpu_session
    )


@pytest.mark.parametrize(
    ("error", "expected"),
    [(RuntimeError("CUDA driver is insufficient\nfile.cc"), "insufficient"), (None, "not load")],
)
def test_a_failed_provider_is_reported_without_output(
    open_session, monkeypatch, capfd, error, expected
):
    patch_initialization(monkeypatch, error)
    with pytest.raises(InputError, match=rf"device 'cuda' \(.*{expected}\).*--device cpu$"):
        open_session("cuda")
    assert open_session("auto")({"x": np.ones(1, np.float32)}) == [1]
    assert capfd.readouterr() == ("", "")


def test_a_failure_during_inference_is_reported_without_output(open_session, monkeypatch, capfd):
    patch_initialization(monkeypatch, None)
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "get_providers", lambda _: ["CUDAExecutionProvider"]
    )
    session = open_session("cuda")
    error = onnxruntime.capi.onnxruntime_pybind11_state.EPFail("no kernel image")
    monkeypatch.setattr(type(session._session._sess), "run", Mock(side_effect=error))
    with pytest.raises(InputError, match="no kernel image"):
        session({"x": np.ones(1, np.float32)})
    assert capfd.readouterr() == ("", "")
