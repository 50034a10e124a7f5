"""The work directory: its saved options, the records of its stages, and the files that it owns."""

import copy
import json
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from esslocal import config as configs
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.splits import resolve_list_paths
from esslocal.formats.model_npz import read_archive
from esslocal.model import load_model
from esslocal.pipeline.shards import verify_checksum
from esslocal.pipeline.stage_inputs import (
    INITIAL_MODEL_KEY,
    WARM_START_KEY,
    from_format_1,
    from_format_2,
)
from esslocal.settings import Config, Table, as_table
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import (
    STATE_FILE_NAME,
    compute_file_digest,
    remove_partial_files,
    write_bytes,
)

STATE_FORMAT_VERSION = 3
MODEL_FILE = "model.npz"
REPORT_FILE = "report.html"
RESULTS_DIRECTORY = "results"
CACHE_DIRECTORY = "cache"
FOLDS_DIRECTORY = "folds"
PICTURES_DIRECTORY = "pictures"
ROUNDS_DIRECTORY = "rounds"
_INITIAL_CONFIG_NAME = "initial model"
"""The `RunOptions.config` of a run that has its settings from the model of `--init`."""


class RunOptions(msgspec.Struct):
    """The command-line options that are saved for later commands."""

    dataset: str = ""
    config: str = ""
    """The name of a built-in config, or the path of a config file."""
    config_table: Table = msgspec.field(default_factory=dict, name="table")
    """That config as it was last read, in case its file is deleted."""
    format_1: bool = False
    """Whether the file was selected under format 1, whose built-in configs it then extends."""
    overrides: list[str] = []
    train_split: str | None = None
    test_split: str | None = None
    classes: list[str] | None = None
    cache: str | None = None
    fold_count: int | None = None
    """The number of cross-validation folds. They replace `test_split`."""
    initial_path: str | None = None
    initial_digest: str | None = None
    """The model file of `--init`, and its digest at that time."""
    trains_anew: bool = False
    """Whether `--init none` has disabled starting from the previous round's weights."""
    keeps_rounds: bool = True
    """False in a sweep, whose runs must be comparable whichever of them have run before."""


class StageRecord(msgspec.Struct):
    """The inputs and outputs of a finished stage."""

    inputs: Table = msgspec.field(name="ingredients")
    shards: list[str] = msgspec.field(default_factory=list, name="artifacts")
    """The shards that the stage used, relative to the cache directory."""
    files: dict[str, str] = {}
    """The digest of each output file, by its path relative to the work directory."""

    def find_changes(self, inputs: Table) -> list[str]:
        """Return the keys whose values differ between `inputs` and the recorded inputs."""
        return [key for key in inputs | self.inputs if self.inputs.get(key) != inputs.get(key)]


class State(msgspec.Struct):
    """The content of `esslocal.json`."""

    format: int = STATE_FORMAT_VERSION
    options: RunOptions = msgspec.field(default_factory=RunOptions, name="choices")
    stages: dict[str, StageRecord] = {}
    owned_files: list[str] = msgspec.field(default_factory=list, name="owned")
    """The only files that a run may replace or delete."""
    rounds: list[StageRecord] = []
    """The records of the train stage of earlier rounds, each with its kept model file."""
    warm_start_key: str | None = None
    """Identifies the data of the rounds that the model's weights started from, if any."""

    def get_initialization_inputs(self) -> Table:
        """Return the stage inputs that identify the weights that training starts from."""
        inputs = {
            INITIAL_MODEL_KEY: self.options.initial_digest,
            WARM_START_KEY: None if self.options.trains_anew else self.warm_start_key,
        }
        return {key: value for key, value in inputs.items() if value}

    def get_output_digests(self) -> dict[str, str]:
        """Return the digest of each output file of the finished stages, by name."""
        return dict(item for record in self.stages.values() for item in record.files.items())


class WorkDir:
    """A work directory and its state, which is written only by `save` and the methods that call it.

    File names are relative to `path`. Use `lock_work_directory` to open one for writing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.exists = (path / STATE_FILE_NAME).exists()
        self.state = self._read_state() if self.exists else State()

    def _read_state(self) -> State:
        state_path = self.path / STATE_FILE_NAME
        try:
            table = json.loads(state_path.read_bytes())
            if table["format"] == 1:  # Its cache has another layout, and is recomputed on demand.
                table["choices"]["format_1"] = True
                for stage, record in table["stages"].items():
                    inputs = from_format_1(stage, record["ingredients"], table["digests"])
                    record |= {"ingredients": inputs, "artifacts": []}
            if table["format"] == 2:
                for stage, record in table["stages"].items():
                    record["ingredients"] = from_format_2(stage, record["ingredients"])
            if table["format"] in range(1, STATE_FORMAT_VERSION + 1):
                return msgspec.convert(table | {"format": STATE_FORMAT_VERSION}, State)
        except ValueError, KeyError, TypeError, AttributeError:
            raise InputError(
                f"{state_path}: damaged; use a new --work directory, with --cache "
                f"{self.path / CACHE_DIRECTORY}"
            ) from None
        raise InputError(
            f"{state_path}: has work directory format {table['format']!r}, and this release reads "
            f"up to format {STATE_FORMAT_VERSION}; upgrade esslocal"
        )

    def require_run(self) -> None:
        """Raise an `InputError` unless a run has been started here."""
        if not self.state.options.dataset:
            raise InputError(
                f"no run here yet; run `esslocal extract DATASET --work {self.path}` first"
            )

    def save(self) -> None:
        """Write the state to `esslocal.json`, atomically."""
        write_bytes(
            self.path / STATE_FILE_NAME, msgspec.json.format(msgspec.json.encode(self.state))
        )
        self.exists = True

    @property
    def cache(self) -> Path:
        """The cache directory: that of `--cache`, or else one inside the work directory."""
        return Path(self.state.options.cache or self.path.resolve() / CACHE_DIRECTORY)

    def update_options(
        self,
        dataset: Path | None = None,
        train_split: str | None = None,
        test_split: str | None = None,
        classes: list[str] | None = None,
        cache: Path | None = None,
        fold_count: int | None = None,
        init: str | Path | None = None,
    ) -> None:
        """Replace the saved options that are not None. An empty `classes` selects all classes.

        A new test split keeps the split that the model was trained on, even if that was a default.
        A test split, or a `fold_count` of 0, ends cross-validation. `init` is a model file, `auto`
        or `none`.
        """
        options = self.state.options
        is_same_dataset = not dataset or str(dataset.absolute()) == options.dataset
        dataset_path = dataset or Path(options.dataset)
        train_split = train_split and resolve_list_paths(train_split, dataset_path)
        test_split = test_split and resolve_list_paths(test_split, dataset_path)
        is_new_test_split = test_split and {test_split, test_split.lower()}.isdisjoint(
            ("none", options.test_split)
        )
        if is_same_dataset and is_new_test_split and not (train_split or options.train_split):
            train_split = self._read_trained_split()
        options.dataset = str(dataset.absolute()) if dataset else options.dataset
        options.cache = str(cache.resolve()) if cache else options.cache
        options.classes = options.classes if classes is None else classes or None
        options.train_split = train_split or options.train_split
        options.test_split = test_split or options.test_split
        if fold_count is not None or test_split:
            options.fold_count = fold_count or None
        if init is not None:
            self._update_initial_model(init)

    def _update_initial_model(self, init: str | Path) -> None:
        options, keyword = self.state.options, init.lower() if isinstance(init, str) else None
        options.trains_anew = keyword == "none"
        options.initial_path = options.initial_digest = None
        if keyword not in ("auto", "none"):
            if not (path := Path(init)).is_file() or path.suffix.lower() == ".onnx":
                raise InputError(f"init must be a model.npz file, auto or none; got {str(init)!r}")
            read_archive(path)  # This reports an unreadable or damaged file.
            options.initial_path = str(path.absolute())
            options.initial_digest = compute_file_digest(path)

    def _read_trained_split(self) -> str | None:
        """Return the training split that the model file records; None if there is no model."""
        with suppress(InputError, OSError):
            if MODEL_FILE in self.state.owned_files:
                header = read_archive(self.path / MODEL_FILE)[0]
                return str(header["about"].get("split", "")) or None
        return None

    @contextmanager
    def restore_on_error(self) -> Iterator[None]:
        """Restore the previous options if the block fails before it has written a model or results.

        After Ctrl-C the new options are kept, so that `--work` alone resumes the run.
        """
        previous = copy.deepcopy(self.state)
        try:
            yield
        except Exception:
            if self.exists and self.state.get_output_digests() == previous.get_output_digests():
                self.state.options, self.state.stages = previous.options, previous.stages
                with suppress(OSError):  # A full disk must not hide the original error.
                    self.save()
            raise

    def resolve_config(self, config: str | None, overrides: Sequence[str]) -> Config:
        """Merge `config` and `overrides` into the saved options, and return the resulting config.

        `config` is a name or a path; None keeps the saved one, and a different one discards the
        saved overrides. Each `KEY=VALUE` in `overrides` replaces any saved override of that key.
        """
        options = self.state.options
        if not (config or options.config) and options.initial_path:
            options.config = _INITIAL_CONFIG_NAME
            options.config_table = as_table(load_model(options.initial_path, "cpu").config)
            log.info("config: that of %s", options.initial_path)
        if not (config or options.config):
            config = configs.get_default_name(self._has_training_boxes(overrides))
            log.info("config: %s, the default here; see `esslocal configs` for others", config)
        if config:
            name = (
                config
                if config in configs.list_config_names()
                else str(configs.locate_config(config))
            )
            if name != options.config:
                options.config, options.config_table, options.overrides = name, {}, []
                options.format_1 = False
        is_config_file = Path(options.config).is_absolute() and Path(options.config).is_file()
        if is_config_file or not options.config_table:
            config_path = configs.locate_config(options.config)
            options.config_table = configs.read_table(config_path, options.format_1)
        new_keys = set(map(_get_override_key, overrides))
        kept = [saved for saved in options.overrides if _get_override_key(saved) not in new_keys]
        options.overrides = [*kept, *overrides]
        return configs.from_table(options.config_table, overrides, options.config, kept)

    def _has_training_boxes(self, overrides: Sequence[str]) -> bool:
        """Return False if the saved training split has image-level labels only."""
        options = self.state.options
        if options.dataset and "data.drafts" not in map(_get_override_key, overrides):
            with suppress(InputError):  # The plan reports an invalid dataset.
                dataset = open_dataset(Path(options.dataset))
                return dataset.has_training_boxes(options.train_split, options.test_split)
        return True

    def get_stale_reason(self, stage: str, inputs: Table, verify_shards: bool = True) -> str | None:
        """Return why `stage` must run again with `inputs`, or None if it is current.

        With `verify_shards`, the checksums of its shards are verified too.
        """
        if (record := self.state.stages.get(stage)) is None:
            return "it has not run"
        if changed_keys := record.find_changes(inputs):
            return f"{', '.join(changed_keys[:3])}{' and more' * (len(changed_keys) > 3)} changed"
        if name := self.find_modified_file(record):
            return f"{name} is missing or edited"
        shard_paths = (self.cache / shard for shard in record.shards)
        if verify_shards and not all(map(verify_checksum, shard_paths)):
            return "some of its stored arrays are missing or damaged"
        return None

    def find_modified_file(self, record: StageRecord) -> str | None:
        """Return the first output file of `record` that is missing or edited, if any."""
        for name, digest in record.files.items():
            if not (self.path / name).is_file() or compute_file_digest(self.path / name) != digest:
                return name
        return None

    def record_stage(
        self, stage: str, inputs: Table, shards: Iterable[str], files: Iterable[str] = ()
    ) -> None:
        """Record `stage` as finished, with its inputs, the shards it used and its output files."""
        digests = {name: compute_file_digest(self.path / name) for name in files}
        self.state.stages[stage] = StageRecord(inputs, sorted(shards), digests)
        self.save()

    def register_output(self, name: str) -> Path:
        """Take ownership of the output file `name` after `check_writable`, and return its path."""
        if name not in self.state.owned_files:
            self.check_writable(name)
            self.state.owned_files.append(name)
            self.save()
        return self.path / name

    def check_writable(self, name: str) -> None:
        """Raise an `InputError` if `name` is an existing file that no run wrote."""
        if name not in self.state.owned_files and (self.path / name).exists():
            raise InputError(
                f"{self.path / name}: not written by esslocal; move it, or use another --work"
            )

    def delete_outputs(self, prefix: str, kept_names: Container[str] = ()) -> None:
        """Delete the owned files whose names start with `prefix`, except `kept_names`."""
        names = self.state.owned_files
        deleted = {name for name in names if name.startswith(prefix) and name not in kept_names}
        for name in deleted:
            if ".." not in Path(name).parts:
                (self.path / name).unlink(missing_ok=True)
        self.state.owned_files = [name for name in names if name not in deleted]
        self.save()


def _get_override_key(override: str) -> str:
    return override.partition("=")[0].strip()


@contextmanager
def lock_work_directory(path: Path) -> Iterator[WorkDir]:
    """Yield the work directory at `path` under an exclusive lock, creating it if necessary.

    Temporary files left by a killed run are deleted. Raises an `InputError` if it is locked.
    """
    from filelock import FileLock, Timeout

    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".esslocal.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{path}: another run is using it; wait, or use another --work directory"
        ) from None
    with lock:
        for directory in (path, path / RESULTS_DIRECTORY, path / ROUNDS_DIRECTORY):
            remove_partial_files(directory)
        yield WorkDir(path)
