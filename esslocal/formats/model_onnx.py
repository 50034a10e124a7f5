"""The exported model: one ONNX file, with the model header and a checksum in its metadata."""

import hashlib
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2

from esslocal.formats.model_npz import MAX_BYTES, MODEL_FORMAT_VERSION, check_format_version
from esslocal.utils.errors import InputError
from esslocal.utils.native_errors import describe_out_of_memory, summarize_error
from esslocal.utils.text_io import read_bytes
from esslocal.utils.types import Array, Arrays

_HEADER_KEY = "esslocal"
_CHECKSUM_KEY = "esslocal.sha256"
_CHECKSUM_PLACEHOLDER = b"0" * 64
"""Replaces the SHA-256 hex digest while the digest is computed."""
_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_LOG_SEVERITY = 4
"""Failures are raised as exceptions, so they need no log line."""


def add_metadata(graph: bytes, header: dict[str, Any]) -> bytes:
    """Return the serialized ONNX `graph` with `header` and a checksum in its metadata."""
    import onnx

    model = onnx.load_from_string(graph)
    header_json = json.dumps({"format": MODEL_FORMAT_VERSION, **header})
    metadata = {_HEADER_KEY: header_json, _CHECKSUM_KEY: _CHECKSUM_PLACEHOLDER.decode()}
    onnx.helper.set_model_props(model, metadata)
    prefix, _, suffix = _split_at_checksum(model.SerializeToString())
    return prefix + _compute_checksum(prefix, suffix) + suffix


def is_own_output(path: Path) -> bool:
    """Return whether the file is empty or an unmodified esslocal export."""
    return not (content := read_bytes(path, MAX_BYTES)) or _has_valid_checksum(content)


def _has_valid_checksum(content: bytes) -> bool:
    prefix, checksum, suffix = _split_at_checksum(content)
    return checksum == _compute_checksum(prefix, suffix)


def _split_at_checksum(content: bytes) -> tuple[bytes, bytes, bytes]:
    # The value's protobuf tag and length take 2 bytes.
    start = content.rfind(_CHECKSUM_KEY.encode()) + len(_CHECKSUM_KEY) + 2
    end = start + len(_CHECKSUM_PLACEHOLDER)
    return content[:start], content[start:end], content[end:]


def _compute_checksum(prefix: bytes, suffix: bytes) -> bytes:
    return hashlib.sha256(prefix + _CHECKSUM_PLACEHOLDER + suffix).hexdigest().encode()


def require_runtime() -> ModuleType:
    """Import ONNX Runtime with telemetry off, or raise an `InputError` on how to install it."""
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError:
        raise InputError(
            'ONNX files need the onnx extra: with Python 3.14, run pip install ".[onnx]" in the '
            "checkout"
        ) from None
    # ORT_DISABLE_TELEMETRY has no effect if the caller imported onnxruntime before esslocal.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxSession:
    """An ONNX Runtime session for an exported model. Its thread count follows OpenCV's.

    `device` is `auto`, `cpu`, `cuda` or `cuda:N`. A non-empty `content` is used in place of the
    file, and `path` then appears only in errors.
    """

    def __init__(self, path: Path, device: str = "auto", content: bytes = b"") -> None:
        self.path, self._device = path, device
        self._uses_gpu = device not in ("auto", "cpu")
        self._content = content or read_bytes(path, MAX_BYTES)
        if not _has_valid_checksum(self._content):
            raise self._make_invalid_file_error()
        self._create_session()
        try:
            self.header = json.loads(self._session.get_modelmeta().custom_metadata_map[_HEADER_KEY])
            check_format_version(path, self.header["format"])
        except KeyError, TypeError, json.JSONDecodeError:
            raise self._make_invalid_file_error() from None
        self.outputs = {output.name: output.shape for output in self._session.get_outputs()}
        """The shape of each output by name, in the graph's order."""

    def __call__(self, inputs: Arrays) -> list[Array]:
        """Run the graph on the named `inputs`, and return its outputs in order."""
        if self._thread_count != cv2.getNumThreads():
            self._create_session()
        try:
            return list(self._session.run(None, inputs))
        except Exception as error:
            if self._uses_gpu and not describe_out_of_memory(error):
                raise self._make_provider_error(summarize_error(error)) from None
            raise

    def _create_session(self) -> None:
        onnxruntime = require_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._thread_count = cv2.getNumThreads()
        options.log_severity_level = _FATAL_LOG_SEVERITY
        options.enable_mem_pattern = False  # It would cache an allocation plan per image size.
        providers = self._select_providers(onnxruntime.get_available_providers())
        if self._uses_gpu:  # Providers are loaded under the global logger.
            onnxruntime.set_default_logger_severity(_FATAL_LOG_SEVERITY)
        try:
            # The fallback to the CPU would print to standard output, where results are written.
            self._session = onnxruntime.InferenceSession(
                self._content, options, providers, enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            if describe_out_of_memory(error):
                raise
            if self._uses_gpu:
                raise self._make_provider_error(summarize_error(error)) from None
            raise self._make_invalid_file_error() from None
        if self._uses_gpu and _CUDA_PROVIDER not in self._session.get_providers():
            raise self._make_provider_error("its CUDA libraries did not load")

    def _select_providers(self, available_providers: list[str]) -> list[Any]:
        device_type, _, device_index = self._device.partition(":")
        if not self._uses_gpu:
            return ["CPUExecutionProvider"]
        if device_type != "cuda" or _CUDA_PROVIDER not in available_providers:
            raise InputError(
                f"ONNX Runtime has no device {self._device!r} here; choose cpu, or for cuda "
                "replace onnxruntime with onnxruntime-gpu"
            )
        return [(_CUDA_PROVIDER, {"device_id": device_index or "0"})]

    def _make_provider_error(self, cause: str) -> InputError:
        return InputError(
            f"ONNX Runtime cannot use device {self._device!r} ({cause}); install the driver, CUDA "
            "and cuDNN versions that onnxruntime-gpu requires, or choose --device cpu"
        )

    def _make_invalid_file_error(self) -> InputError:
        return InputError(
            f"{self.path}: damaged, edited, or not exported by esslocal; "
            "create it with `esslocal export MODEL.npz`"
        )
