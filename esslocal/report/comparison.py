"""A comparison of methods: runs grouped by their settings, with statistics over seeds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from esslocal.report.comparison_tables import format_comparison
from esslocal.report.pr_plot import save_pr_plot
from esslocal.report.scored_run import ScoredRun, format_setting
from esslocal.scoring.evaluate import average_defined
from esslocal.scoring.significance import Difference, MeanApSamples, compute_difference
from esslocal.settings import Table
from esslocal.utils.types import Array

MAX_SETTING_COLUMNS = 6
"""A table with more would not fit a page. JSON and CSV have no limit."""
_SEED_SUFFIX_PATTERN = re.compile(r"(^|[-_,. /\\]+)((seed|run|s)[-_=]?)?\d+$|seed[-_=]?\d+$")


class Statistic(NamedTuple):
    """A metric's mean over runs, and its sample standard deviation, which needs two runs."""

    mean: float | None
    std: float | None

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Statistic:
        """Summarize the `values` that are not None."""
        defined = [value for value in values if value is not None]
        std = float(np.std(defined, ddof=1)) if len(defined) > 1 else None
        return cls(average_defined(defined), std)


@dataclass
class Method:
    """One row of a comparison: runs that differ only in their seed, or that have the same name."""

    runs: list[ScoredRun]
    source_name: str
    """The name of its sweep, work directories or results."""
    name: str = ""
    """`source_name`, with the settings that distinguish the methods of one source."""
    settings: Table = field(default_factory=dict)
    """Its values of the settings that differ between methods, by dotted key."""
    difference: Difference | None = None
    """The gain over the first method. None for that method, and for one on other test data."""
    test: Method | None = None
    """For the method that a sweep chose, its runs on the test split if they were requested."""

    @property
    def ap(self) -> Statistic:
        """The mean AP over classes."""
        return Statistic.from_values(run.evaluation.mean.ap for run in self.runs)

    @property
    def class_aps(self) -> dict[str, Statistic]:
        """The AP of each class."""
        labels = dict.fromkeys(label for run in self.runs for label in run.evaluation.classes)
        return {
            label: Statistic.from_values(run.get_class_ap(label) for run in self.runs)
            for label in labels
        }

    @property
    def metrics(self) -> dict[str, float | None]:
        """The mean over runs of each of `ScoredRun.metrics`."""
        return {
            key: average_defined(run.metrics.get(key) for run in self.runs)
            for key in self.runs[0].metrics
        }

    def get_precisions(self, label: str) -> Array:
        """Return the (runs, recall levels) curves of a class; no rows if it has no objects."""
        return np.array([run.precisions[label] for run in self.runs if label in run.precisions])

    def get_ap_samples(self) -> MeanApSamples:
        """Return each run's mean AP, on the test set and on its resamples."""
        return MeanApSamples(
            np.array([run.evaluation.mean.ap for run in self.runs], float),
            np.array([run.ap_samples[:, -1] for run in self.runs]),
        )


class Comparison:
    """The methods among `runs`, in order of their first run. The first method is the reference.

    Attributes
    ----------
    methods
        A `Method` per row.
    classes
        The classes of any method.
    setting_keys
        The dotted keys of the settings that differ between methods.
    warnings
        Messages about repeated runs, and about methods that cannot be compared with the reference.
    errors
        A message for each failed run or unreadable image of a sweep.
    chosen
        The method that a sweep chose; otherwise None.
    table
        The key in `METRIC_TITLES_BY_TABLE` of the secondary metrics to show, or None.
    """

    def __init__(self, runs: Sequence[ScoredRun], table: str | None = None) -> None:
        self.table = table
        self.chosen: Method | None = None
        self.warnings: list[str] = []
        self.errors: list[str] = []
        self.classes = list(
            dict.fromkeys(label for run in runs for label in run.evaluation.classes)
        )
        self.methods = [Method(group, _get_source_name(group)) for group in self._group_runs(runs)]
        self.setting_keys = _assign_differing_settings(self.methods)
        _assign_unique_names(self.methods)
        reference, *others = self.methods
        for method in others:
            if method.runs[0].test_key != reference.runs[0].test_key:
                self.warnings.append(
                    f"{method.name} differs from {reference.name} in its test images, classes or "
                    "protocol, so their metrics cannot be compared directly"
                )
            elif reference.ap.mean is not None:
                samples = method.get_ap_samples(), reference.get_ap_samples()
                method.difference = compute_difference(*samples, reference.runs[0].object_count)

    def _group_runs(self, runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
        """Group `runs` by method, without copies, which would understate the variance."""
        groups = defaultdict[tuple[str, str], list[ScoredRun]](list)
        for run in runs:
            group = groups[run.get_method_key(), run.test_key]
            if original := next(filter(run.is_copy_of, group), None):
                self.warnings.append(f"{run.path} repeats the run {original.path}, so counts once")
            else:
                group.append(run)
        return list(groups.values())

    @property
    def best(self) -> Method:
        """The first method with the highest mean AP, among those on the reference's test data."""
        comparable = [self.methods[0], *(method for method in self.methods if method.difference)]
        return max(comparable, key=lambda method: method.ap.mean or 0)

    def get_max_class_ap(self, label: str) -> float:
        """Return the highest mean AP of any method on the class `label`."""
        return max(
            average_defined(run.get_class_ap(label) for run in method.runs) or 0
            for method in self.methods
        )

    def list_setting_columns(self) -> list[str]:
        """List at most `MAX_SETTING_COLUMNS` of `setting_keys`, for a table.

        If there are more, `config` replaces the settings that differ only between configs.
        """
        if len(self.setting_keys) <= MAX_SETTING_COLUMNS:
            return self.setting_keys
        settings_by_config = defaultdict[str, list[Table]](list)
        for method in self.methods:
            settings_by_config[method.settings.get("config", "")].append(method.settings)
        keys = {"config"}.union(*map(_list_differing_keys, settings_by_config.values()))
        columns = [key for key in self.setting_keys if key in keys]
        return columns if len(columns) <= MAX_SETTING_COLUMNS else []

    def get_row_title(self, method: Method) -> str:
        """Return the name of `method` in a table that has the columns of `list_setting_columns`."""
        return method.source_name if self.list_setting_columns() else method.name

    def to_text(self, output_format: str = "text", per_class: bool = False) -> str:
        """Format as `text`, `json`, `csv`, `markdown` or `latex`; `per_class` adds AP by class."""
        return format_comparison(self, output_format, per_class)

    def save_plot(self, path: str | Path, force: bool = False) -> None:
        """Write each class's precision-recall curves to a PDF, SVG or PNG file.

        Without `force`, only an unmodified earlier plot is replaced.
        """
        save_pr_plot(self, Path(path), force)

    def __repr__(self) -> str:
        return self.to_text()


def _get_source_name(runs: Sequence[ScoredRun]) -> str:
    """Return the name that `runs` share, apart from a seed suffix; else that of their config."""
    if len(names := {run.name for run in runs}) > 1:
        names = {_SEED_SUFFIX_PATTERN.sub("", name) for name in names}
    return (names.pop() if len(names) == 1 else "") or runs[0].config_name or runs[0].name


def _list_differing_keys(tables: Sequence[Table]) -> list[str]:
    """List the keys whose values are not the same in all of the flat `tables`."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _assign_differing_settings(methods: Sequence[Method]) -> list[str]:
    """Set `Method.settings`, and return their keys. Results files have no settings to compare."""
    methods, tables = [method for method in methods if method.runs[0].settings], []
    for method in methods:
        run_tables = [{"config": run.config_name} | run.settings for run in method.runs]
        varying_keys = _list_differing_keys(run_tables)
        tables.append(
            {key: value for key, value in run_tables[0].items() if key not in varying_keys}
        )
    keys = _list_differing_keys(tables)
    if len(keys) <= MAX_SETTING_COLUMNS + 1 and "config" in keys:
        keys.remove("config")  # The settings themselves fit the table.
    if {"train_split", "classes"} & {*keys} and "training_data" in keys:
        keys.remove("training_data")  # Those keys explain why the fingerprint differs.
    for method, table in zip(methods, tables, strict=True):
        method.settings = {key: table[key] for key in keys if key in table}
    return keys


def _assign_unique_names(methods: Sequence[Method]) -> None:
    """Set `Method.name` to the source's name, with differing settings if that is ambiguous."""
    methods_by_source = defaultdict[str, list[Method]](list)
    for method in methods:
        methods_by_source[method.source_name].append(method)
    for source_name, group in methods_by_source.items():
        keys = _list_differing_keys([method.settings for method in group])
        for method in group:
            settings = ", ".join(
                f"{key}={format_setting(method.settings[key])}"
                for key in (keys if len(keys) <= MAX_SETTING_COLUMNS else ())
                if key in method.settings
            )
            prefix = source_name if len(methods_by_source) > 1 or not settings else ""
            method.name = ": ".join(filter(None, (prefix, settings)))
    name_counts = Counter(method.name for method in methods)
    for method in methods:
        if name_counts[method.name] > 1:
            method.name = method.source_name = method.runs[0].path
