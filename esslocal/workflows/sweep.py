"""A sweep: runs for a grid of settings and seeds, their comparison, and a test of the best."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.splits import resolve_list_paths
from esslocal.detectors.registry import find_family
from esslocal.pipeline.grid import Grid, Variant, build_variant, expand_grid, to_grid
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.scheduling import RunRequest, execute_runs
from esslocal.pipeline.sweep_directory import (
    TEST_DIRECTORY,
    VALIDATION_DIRECTORY,
    SweepDirectory,
)
from esslocal.pipeline.sweep_splits import choose_sweep_options
from esslocal.pipeline.workdir import RunOptions, WorkDir, lock_work_directory
from esslocal.pipeline.workers import Workers
from esslocal.report.comparison import Comparison
from esslocal.report.scored_run import ScoredRun
from esslocal.settings import Config
from esslocal.utils.arguments import StrPath, check_count, check_device, parse_names, parse_path
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.text_tables import format_cell
from esslocal.workflows.compare import Scoring, score_plan


def sweep(
    dataset: StrPath | None,
    work: StrPath,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | None = None,
    *,
    config: StrPath | None = None,
    overrides: Sequence[str] = (),
    train_split: str | None = None,
    val_split: str | None = None,
    test_split: str | None = None,
    folds: int | None = None,
    classes: Sequence[str] | None = None,
    init: StrPath | None = None,
    cache: StrPath | None = None,
    protocol: str | None = None,
    table: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
) -> Comparison:
    """Train and validate each combination of `grid` with each seed, and compare them.

    Finished work is reused, and the directory `work` saves every argument from `dataset` to `cache`
    for later calls. A failed run is logged and listed in `Comparison.errors`; an `InputError` is
    raised only if no run succeeds.

    Parameters
    ----------
    grid
        The values of each setting, by dotted key, such as `{"localizer.C": [10, 100]}`.
    seeds
        The number of consecutive seeds, starting at the config's; 1 at first.
    val_split, folds
        The split on which to choose, or the number of cross-validation folds that replace it. The
        default is `val`, or else a holdout of the training split.
    test_split
        If given, the chosen setting alone is also trained and scored as `esslocal run` would.
    protocol, table
        As for `compare`.

    The other parameters are the options of `esslocal run`; `overrides` is `--set`.
    """
    (scoring := Scoring(protocol, table)).validate()
    check_device(device)
    for name, count in (("seeds", seeds), ("jobs", jobs)):
        if count is not None:
            check_count(name, count)
    if folds and val_split:
        raise InputError("--folds replaces --val-split; give only one of them")
    path, requested_grid = parse_path("work", work), to_grid(grid or {})
    overrides = parse_names("overrides", overrides) if overrides else []
    class_names = parse_names("classes", classes) if classes else []
    directory = SweepDirectory(path)
    if WorkDir(path).exists:
        raise InputError(f"{path}: holds a single run; give the sweep another --work directory")
    if not (dataset or directory.state.options.dataset):
        raise InputError(f"no sweep here yet; run `esslocal sweep DATASET --work {path}` first")

    with lock_work_directory(path) as editor:
        # This `WorkDir` is never saved. It updates the options by the same rules as a run's.
        state = (directory := SweepDirectory(path)).state
        editor.state.options = options = state.options
        editor.update_options(
            None if dataset is None else parse_path("dataset", dataset),
            train_split,
            test_split,
            None if classes is None else class_names,
            None if cache is None else parse_path("cache", cache),
            0 if val_split else options.fold_count if folds is None else folds,
            init if init is None or isinstance(init, str) else parse_path("init", init),
        )
        if val_split:
            state.validation_split = resolve_list_paths(val_split, Path(options.dataset))
        base_config = editor.resolve_config(str(config) if config else None, overrides)
        editor.cache.mkdir(parents=True, exist_ok=True)
        runner = _SweepRunner(directory, editor.cache, scoring, Workers(jobs, scheduler, device))
        variants = runner.update_grid(requested_grid, seeds, base_config, overrides)
        return runner.run_variants(variants)


class _SweepRunner:
    """Executes a sweep whose directory is locked, and collects its errors."""

    def __init__(
        self, directory: SweepDirectory, cache_directory: Path, scoring: Scoring, workers: Workers
    ) -> None:
        self._directory, self._cache_directory = directory, cache_directory
        self._scoring, self._workers = scoring, workers
        self._errors: list[str] = []
        self._logged_warnings: set[str] = set()

    def update_grid(
        self, grid: Grid, seed_count: int | None, base_config: Config, overrides: Sequence[str]
    ) -> list[Variant]:
        """Merge `grid` and the seeds into the state, unsaved, and return all its variants.

        `overrides` are those of this command, which must not conflict with the grid.
        """
        state, seed_values = self._directory.state, grid.pop("seed", None)
        requested = None
        if grid or not state.variants:
            requested, errors = expand_grid(grid, state.options)
            self._record_errors(f"failed {error}" for error in errors)
        variants = self._directory.merge_variants(requested)
        if not variants:
            raise InputError("no saved combination suits the new settings; give another --grid")
        state.variants = [variant.overrides for variant in variants]

        set_keys = {override.partition("=")[0].strip() for override in overrides}
        varied_keys = {override.partition("=")[0] for row in state.variants for override in row}
        for key in sorted(set_keys & (varied_keys | ({"seed"} if seed_values else set()))):
            raise InputError(f"the sweep varies {key}, so --set cannot; give its values by --grid")
        if seed_values and seed_count:
            raise InputError("--seeds replaces --grid seed=...; give only one of them")
        if seed_values:
            seed_variants = (build_variant(state.options, [f"seed={text}"]) for text in seed_values)
            state.seeds = [*dict.fromkeys(variant.config.seed for variant in seed_variants)]
        elif seed_count or "seed" in set_keys or not state.seeds:
            count = seed_count or len(state.seeds) or 1
            state.seeds = [base_config.seed + offset for offset in range(count)]
        return variants

    def run_variants(self, variants: Sequence[Variant]) -> Comparison:
        """Save the state, validate all `variants`, and test the best if that is requested."""
        validation_options, test_options = self._choose_options(variants[0].config)
        requests = [
            self._build_requests(variant, validation_options, VALIDATION_DIRECTORY)
            for variant in variants
        ]
        self._check_data([variant_requests[0] for variant_requests in requests])
        self._directory.save()
        all_requests = [request for variant_requests in requests for request in variant_requests]
        if not (runs := self._execute_requests(all_requests)):
            raise InputError(f"every run of the sweep failed; the last: {self._errors[-1]}")
        comparison = Comparison([*runs.values()], self._scoring.table)
        comparison.chosen = chosen = comparison.best
        chosen_variant = next(
            variant
            for variant, variant_requests in zip(variants, requests, strict=True)
            if any(runs.get(request.path) is chosen.runs[0] for request in variant_requests)
        )
        if chosen_variant.overrides:  # A table of one row has no column for them.
            log.info("sweep: chose %s", ", ".join(chosen_variant.overrides))
        if test_options:
            log.info("sweep: testing on %s", test_options.test_split)
            test_requests = self._build_requests(chosen_variant, test_options, TEST_DIRECTORY)
            if test_runs := self._execute_requests(test_requests):
                chosen.test = Comparison([*test_runs.values()]).methods[0]
        self._log_warnings(comparison.warnings)
        comparison.errors = self._errors
        return comparison

    def _choose_options(self, config: Config) -> tuple[RunOptions, RunOptions | None]:
        state, data = self._directory.state, config.data
        options = replace(state.options, cache=str(self._cache_directory), keeps_rounds=False)
        dataset = open_dataset(
            Path(options.dataset),
            data.exif,
            self._cache_directory / ".esslocal.copies",
            data.empty_images,
            find_family(config.family).uses_boxes,
        )
        output_directory = self._directory.path.absolute()
        return choose_sweep_options(dataset, options, state.validation_split, output_directory)

    def _build_requests(
        self, variant: Variant, options: RunOptions, subdirectory: str
    ) -> list[RunRequest]:
        """Build the request of `variant` for each seed."""
        requests = []
        for seed in self._directory.state.seeds:
            overrides, config = build_variant(options, [*variant.overrides, f"seed={seed}"])
            path = self._directory.get_run_path(variant.overrides, seed, subdirectory).absolute()
            run_options = replace(options, overrides=[*options.overrides, *overrides])
            requests.append(RunRequest(path, run_options, config))
        return requests

    def _check_data(self, requests: Sequence[RunRequest]) -> None:
        """Log the data's warnings before any training. Raise an error that all `requests` have."""
        for request in requests:
            work = WorkDir(request.path)
            work.state.options = request.options
            try:
                selection = (plan := Plan(work, request.config)).selection
            except InputError:
                if request is requests[-1]:
                    raise
                continue
            if not selection.scored_images:
                raise InputError(
                    f"the validation split {selection.test_split} has no labelled images; "
                    "name another with --val-split"
                )
            self._log_warnings(plan.iter_warnings())
            return

    def _execute_requests(self, requests: Sequence[RunRequest]) -> dict[Path, ScoredRun]:
        """Return the score of each request that succeeds, by path and in the given order."""
        log.info("sweep: %s in %s", format_count(len(requests), "run"), self._directory.path)
        evaluate, runs = partial(score_plan, scoring=self._scoring), {}
        for number, outcome in enumerate(execute_runs(requests, evaluate, self._workers), 1):
            self._log_warnings(outcome.warnings)
            self._record_errors(f"skipped {message}" for message in outcome.read_errors)
            if (run := outcome.result) is None:
                self._record_errors([f"failed {outcome.path.name}: {outcome.error}"])
                continue
            run.name = self._directory.path.resolve().name
            run.path = str(self._directory.path.joinpath(*outcome.path.parts[-2:]))
            runs[outcome.path], ap = run, format_cell(run.evaluation.mean.ap)
            log.info("%s: AP %s (%d of %d)", outcome.path.name, ap, number, len(requests))
        return {request.path: runs[request.path] for request in requests if request.path in runs}

    def _record_errors(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._errors:
                self._errors.append(message)
                log.error("%s", message)

    def _log_warnings(self, messages: Iterable[str]) -> None:
        """Log those of `messages` that this sweep has not logged yet."""
        for message in messages:
            if message not in self._logged_warnings:
                self._logged_warnings.add(message)
                log.warning("%s", message)
