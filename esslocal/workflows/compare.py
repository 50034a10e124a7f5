"""Comparison of runs, sweeps and any detector's results files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from esslocal.boxes import Annotation, Detections
from esslocal.datasets.dataset import Dataset, open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.datasets.selection import has_box_annotations, select_scored
from esslocal.formats.annotations.class_names import list_labels, resolve_class_names
from esslocal.pipeline.evaluate import (
    compute_baseline,
    read_score_threshold,
    read_scored_detections,
)
from esslocal.pipeline.plan import Plan, load_saved_plan
from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.sweep_directory import SweepDirectory, is_sweep_directory
from esslocal.pipeline.workdir import WorkDir
from esslocal.report.comparison import Comparison
from esslocal.report.scored_run import (
    METRIC_TITLES_BY_TABLE,
    ScoredRun,
    score_image_level_run,
    score_run,
)
from esslocal.scoring.evaluate import PROTOCOL_NAMES, evaluate, get_default_protocol
from esslocal.scoring.ordinary import Ordinary
from esslocal.settings import Table, as_table
from esslocal.utils.arguments import StrPath, parse_names, parse_path
from esslocal.utils.errors import InputError, log
from esslocal.utils.json_cache import get_user_cache_path
from esslocal.utils.progress import show_progress


class Scoring(NamedTuple):
    """How each run of a comparison is scored. The fields are arguments of `compare`."""

    protocol: str | None = None
    table: str | None = None
    classes: Sequence[str] = ()

    def needs_metric(self, key: str) -> bool:
        """Return whether `table` includes the secondary metric `key`."""
        return key in METRIC_TITLES_BY_TABLE.get(self.table or "", {})

    def validate(self) -> None:
        """Raise an `InputError` for an unknown `protocol` or `table`."""
        for name, value, choices in (
            ("protocol", self.protocol, PROTOCOL_NAMES),
            ("table", self.table, METRIC_TITLES_BY_TABLE),
        ):
            if value is not None and value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


class _TestSet(NamedTuple):
    dataset: Dataset
    split: str
    annotations: list[Annotation]
    classes: list[str]
    """Those of the run that defines the test set; empty for one that the user named."""


def compare(
    sources: StrPath | Iterable[StrPath],
    *,
    names: Sequence[str] = (),
    dataset: StrPath | None = None,
    split: str | None = None,
    classes: Sequence[str] = (),
    protocol: str | None = None,
    table: str | None = None,
) -> Comparison:
    """Compare methods by AP, with a row for the runs that differ only in their seed.

    Parameters
    ----------
    sources
        Work directories, sweep directories, and results in any format that `evaluate` reads.
    names
        A name for each source, if any. Sources with the same name are runs of one method.
    dataset, split
        The ground truth of the results files; by default that of the first run.
    classes
        The classes to score; by default those of each source.
    protocol
        The AP protocol; by default that of the dataset's year.
    table
        `voc` adds total recall, total precision and the AP of the central box baseline. `ordinary`
        adds COCO AP, precision, recall and F1, and `all` adds both sets.
    """
    items = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    paths = [parse_path("sources", item) for item in items]
    names = parse_names("names", names) if names else []
    classes = parse_names("classes", classes) if classes else []
    (scoring := Scoring(protocol, table, classes)).validate()
    if not paths:
        raise InputError("sources is empty; name a work directory, a sweep or a results file")
    if names and len(names) != len(paths):
        raise InputError(f"give one name for each of the {len(paths)} sources; got {len(names)}")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory; check the path")
    if (dataset or split) and all(map(_has_runs, paths)):
        raise InputError("--dataset and --split apply to results files; a run has its own split")

    loader = _SourceLoader(scoring, parse_path("dataset", dataset) if dataset else None, split)
    # Runs are loaded first, since the results files are scored on the test set of the first one.
    indices = sorted(range(len(paths)), key=lambda index: not _has_runs(paths[index]))
    runs_by_index = {index: loader.load_runs(paths[index]) for index in indices}
    for index, name in enumerate(names):
        is_one_method = len({run.get_method_key() for run in runs_by_index[index]}) == 1
        for run in runs_by_index[index]:
            run.name, run.has_explicit_name = name, is_one_method
    runs = [run for index in range(len(paths)) for run in runs_by_index[index]]
    comparison = Comparison(runs, table)
    comparison.warnings[:0] = loader.warnings
    for warning in comparison.warnings:
        log.warning("%s", warning)
    return comparison


def score_plan(plan: Plan, scoring: Scoring) -> ScoredRun:
    """Score a finished run. Raise an `InputError` if it is stale or has no labelled test split."""
    detections, test_set = read_scored_detections(plan), _get_test_set(plan)
    threshold = read_score_threshold(plan) if scoring.needs_metric("f1") else None
    run = _score_detections(plan.work.path, detections, test_set, scoring, threshold)
    if scoring.needs_metric("central_box_ap") and plan.selection.has_test_boxes:
        baseline = compute_baseline(detections, test_set.annotations, plan.config.data.exif)
        classes, protocol = list(run.evaluation.classes), run.evaluation.protocol
        run.add_baseline(
            evaluate(baseline, test_set.annotations, classes, protocol, plan.dataset.image_ids)
        )
    run.set_settings(collect_method_settings(plan))
    run.config_name = get_config_name(plan)
    return run


def collect_method_settings(plan: Plan) -> Table:
    """Return a run's settings as a nested table, with keys that identify its training data."""
    inputs = plan.get_stage_inputs("train")
    fingerprints = {key: value for key, value in inputs.items() if key.startswith("the ")}
    return dict(
        as_table(plan.config),
        train_split=plan.selection.train_split,
        classes=plan.selection.classes,
        training_data=compute_key(fingerprints)[:8],
    )


def get_config_name(plan: Plan) -> str:
    """Return the name of a run's built-in config, or of its config file."""
    return Path(plan.work.state.options.config).name


def _has_runs(path: Path) -> bool:
    return is_sweep_directory(path) or (path.is_dir() and WorkDir(path).exists)


def _get_test_set(plan: Plan) -> _TestSet:
    selection = plan.selection
    split = selection.test_split or ""
    return _TestSet(plan.dataset, split, selection.scored_images, selection.scored_classes)


def _score_detections(
    path: Path,
    detections: Detections,
    test_set: _TestSet,
    scoring: Scoring,
    threshold: float | None = None,
) -> ScoredRun:
    dataset, _, annotations, classes = test_set
    if scoring.classes:
        gt_classes = {label for annotation in annotations for label in list_labels(annotation)}
        classes = resolve_class_names(scoring.classes, [*gt_classes, *classes])
    name = path.resolve().name
    if not has_box_annotations(annotations):
        return score_image_level_run(name, str(path), detections, annotations, classes)
    protocol, image_ids = scoring.protocol or get_default_protocol(dataset.year), dataset.image_ids
    run = score_run(name, str(path), detections, annotations, classes, protocol, image_ids)
    if scoring.needs_metric("f1"):
        metrics = Ordinary(detections, annotations, classes, threshold, image_ids)
        run.add_detection_metrics(metrics.mean)
    return run


class _SourceLoader:
    """Scores sources one at a time, and retains only the test set of the first run."""

    def __init__(self, scoring: Scoring, dataset_path: Path | None, split: str | None) -> None:
        self.warnings: list[str] = []
        self._scoring, self._dataset_path, self._split = scoring, dataset_path, split
        self._run_test_set: _TestSet | None = None

    def load_runs(self, path: Path) -> list[ScoredRun]:
        """Score the runs of a sweep, the run of a work directory, or results files."""
        if not is_sweep_directory(path):
            return [self._score_work_directory(path) if _has_runs(path) else self._score_file(path)]
        if not (runs := list(self._iter_sweep_runs(path))):
            raise InputError(f"{path}: has no finished run; run `esslocal sweep --work {path}`")
        return runs

    def _iter_sweep_runs(self, path: Path) -> Iterator[ScoredRun]:
        for run_path in show_progress("compare", SweepDirectory(path).list_run_paths()):
            try:
                if not WorkDir(run_path).exists:
                    raise InputError("it has not started")
                run = self._score_work_directory(run_path)
            except InputError as error:
                self.warnings.append(f"excluded {run_path}: {str(error).partition(';')[0]}")
            else:
                run.name = path.resolve().name
                yield run

    def _score_work_directory(self, path: Path) -> ScoredRun:
        run = score_plan(plan := load_saved_plan(path), self._scoring)
        self._run_test_set = self._run_test_set or _get_test_set(plan)
        return run

    def _score_file(self, path: Path) -> ScoredRun:
        """Score results files, on only the classes of the first run if they include those."""
        if not (self._dataset_path or self._run_test_set):
            raise InputError(
                f"{path}: not a work directory or a sweep; to score it as results, pass --dataset"
            )
        test_set = self._results_test_set
        detections, classes = read_results(
            path, test_set.split, test_set.dataset, test_set.annotations
        )
        if not (test_set.classes and {*test_set.classes} <= {*classes}):
            test_set = test_set._replace(classes=classes)
        elif not self._scoring.classes and (unscored := {*classes} - {*test_set.classes}):
            names = ", ".join(sorted(unscored))
            self.warnings.append(f"{path} is scored on the run's classes, which exclude {names}")
        return _score_detections(path, detections, test_set, self._scoring)

    @cached_property
    def _results_test_set(self) -> _TestSet:
        """The test set of the first run, unless the user named another dataset or split."""
        run_test_set, path = self._run_test_set, self._dataset_path
        dataset = open_dataset(path, "auto", get_user_cache_path(path)) if path else None
        if run_test_set and (
            not dataset or dataset.root.resolve() == run_test_set.dataset.root.resolve()
        ):
            dataset = run_test_set.dataset
            if (
                not self._split
                or dataset.split_index.resolve_name(self._split) == run_test_set.split
            ):
                return run_test_set
        assert dataset is not None
        split = self._split or dataset.choose_splits(None, None)[1] or "all"
        annotations, warnings = select_scored(dataset, split)
        if not annotations:
            raise InputError(f"{dataset.root}: split {split!r} has no annotations to score against")
        self.warnings += warnings
        return _TestSet(dataset, split, annotations, [])
