"""A sweep's directory: its saved options and grid, a work directory per run, and their cache."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from esslocal.pipeline.grid import Variant, build_variant
from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.workdir import REPORT_FILE, RunOptions, WorkDir
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import SWEEP_FILE_NAME, write_bytes
from esslocal.utils.overwrite import is_unmodified_output

SWEEP_FORMAT_VERSION = 1
VALIDATION_DIRECTORY = "runs"
TEST_DIRECTORY = "test"
_MAX_NAME_LENGTH = 80
_UNSAFE_CHARACTER_PATTERN = re.compile(r"[^A-Za-z0-9.,=+_-]")


class SweepState(msgspec.Struct):
    """The content of a sweep's state file. Its runs are `variants` × `seeds`."""

    format: int = SWEEP_FORMAT_VERSION
    options: RunOptions = msgspec.field(default_factory=RunOptions)
    """The options that all runs share, as the user gave them."""
    validation_split: str | None = None
    variants: list[list[str]] = []
    """The overrides of each variant."""
    seeds: list[int] = []


def is_sweep_directory(path: Path) -> bool:
    """Return whether a sweep has been started at `path`."""
    return (path / SWEEP_FILE_NAME).is_file()


class SweepDirectory:
    """A sweep's directory and its state, which only `save` writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = self._read_state() if is_sweep_directory(path) else SweepState()

    def _read_state(self) -> SweepState:
        state_path = self.path / SWEEP_FILE_NAME
        try:
            state = msgspec.json.decode(state_path.read_bytes(), type=SweepState)
        except msgspec.DecodeError:
            raise InputError(
                f"{state_path}: damaged; delete it and repeat the whole `esslocal sweep` command, "
                "which reuses the finished runs"
            ) from None
        if state.format != SWEEP_FORMAT_VERSION:
            raise InputError(
                f"{state_path}: has sweep format {state.format}, and this release reads format "
                f"{SWEEP_FORMAT_VERSION}; upgrade esslocal"
            )
        return state

    def save(self) -> None:
        """Write the state atomically, and delete the report if it describes another state."""
        state_path, report_path = self.path / SWEEP_FILE_NAME, self.path / REPORT_FILE
        content = msgspec.json.format(msgspec.json.encode(self.state))
        if not state_path.exists() or state_path.read_bytes() != content:
            write_bytes(state_path, content)
            if is_unmodified_output(report_path):
                report_path.unlink()
                log.info("%s: deleted as stale; `esslocal report` writes it again", report_path)

    def get_run_path(
        self, overrides: Sequence[str], seed: int, subdirectory: str = VALIDATION_DIRECTORY
    ) -> Path:
        """Return the work directory of a variant's run. A digest keeps an altered name unique."""
        name = ",".join(overrides)
        safe_name = _UNSAFE_CHARACTER_PATTERN.sub("_", name)[:_MAX_NAME_LENGTH]
        if safe_name != name:
            safe_name += f"-{compute_key(name)[:8]}"
        return self.path / subdirectory / ",".join(filter(None, [safe_name, f"seed={seed}"]))

    def list_run_paths(self) -> list[Path]:
        """List the work directories of all runs on the validation split, finished or not."""
        state = self.state
        return [
            self.get_run_path(overrides, seed)
            for overrides in state.variants
            for seed in state.seeds
        ]

    def merge_variants(self, requested: Sequence[Variant] | None) -> list[Variant]:
        """Return the saved variants that have a finished run, followed by the `requested` ones.

        None selects all saved variants. A variant that is both keeps its saved overrides, and
        therefore its work directories.
        """
        saved = list[Variant]()
        for overrides in self.state.variants:
            try:
                saved.append(build_variant(self.state.options, overrides))
            except InputError as error:
                log.warning("removed %s from the sweep: %s", ",".join(overrides), error)
        if requested is None:
            return saved
        merged = [
            next((variant for variant in saved if variant.config == new.config), new)
            for new in requested
        ]
        others = [variant for variant in saved if variant not in merged]
        return [*filter(self._has_finished_run, others), *merged]

    def _has_finished_run(self, variant: Variant) -> bool:
        for seed in self.state.seeds:
            with suppress(InputError):
                if "localize" in WorkDir(self.get_run_path(variant.overrides, seed)).state.stages:
                    return True
        return False
