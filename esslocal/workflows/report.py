"""Assembly of the HTML report from the results of runs and sweeps."""

from collections.abc import Sequence
from pathlib import Path

from esslocal.pipeline.evaluate import RunResults, read_score_threshold, read_scored_detections
from esslocal.pipeline.plan import Plan, load_saved_plan
from esslocal.pipeline.sweep_directory import is_sweep_directory
from esslocal.pipeline.workdir import REPORT_FILE, lock_work_directory
from esslocal.report import summary
from esslocal.report.classification import render_classification_page
from esslocal.report.comparison import Comparison
from esslocal.report.page import render_page
from esslocal.scoring.evaluate import get_default_protocol
from esslocal.utils.files import write_bytes
from esslocal.utils.overwrite import guard_output
from esslocal.workflows.compare import collect_method_settings, compare, get_config_name


def write_report(work_directories: Sequence[Path]) -> Path:
    """Write a report that compares runs or sweeps into the first directory, and return its path.

    Each run has a section. Of a sweep, only the first run of its best method has one.
    """
    comparison = None
    if any(map(is_sweep_directory, work_directories)):
        comparison = compare(work_directories, table="all")
    plans = [
        load_saved_plan(_find_best_run(path, comparison) if comparison else path)
        for path in work_directories
    ]
    page = _render_plans(plans, comparison).encode()
    if is_sweep_directory(work_directories[0]):
        with guard_output(path := work_directories[0] / REPORT_FILE):
            write_bytes(path, page)
        return path
    with lock_work_directory(work_directories[0]) as work:
        write_bytes(path := work.register_output(REPORT_FILE), page)
        work.record_stage("report", plans[0].get_report_inputs(), ())
    return path


def _render_plans(plans: Sequence[Plan], comparison: Comparison | None) -> str:
    """Render the detection report, or the classification report if a run has no test boxes."""
    if all(plan.selection.has_test_boxes or not plan.selection.scored_images for plan in plans):
        return render_page([_load_run(plan) for plan in plans], comparison)
    return render_classification_page(
        [
            (
                plan.work.path.resolve().name,
                read_scored_detections(plan),
                plan.selection.scored_images,
                plan.selection.scored_classes,
            )
            for plan in plans
        ]
    )


def _find_best_run(path: Path, comparison: Comparison) -> Path:
    """Return the first run of the best method in the sweep at `path`; a run's `path` as it is."""
    if not is_sweep_directory(path):
        return path
    methods = sorted(comparison.methods, key=lambda method: -(method.ap.mean or 0))
    run_paths = (Path(run.path) for method in methods for run in method.runs)
    # A sweep whose runs all repeat those of an earlier source has none in the comparison.
    return next(
        (run_path for run_path in run_paths if run_path.is_relative_to(path)),
        Path(comparison.best.runs[0].path),
    )


def _load_run(plan: Plan) -> summary.RunResults:
    _, detections, baseline = RunResults.from_plan(plan)
    dataset, selection = plan.dataset, plan.selection
    split = selection.test_split or ""
    if fold_count := plan.work.state.options.fold_count:
        split += f", by {fold_count}-fold cross-validation"
    return summary.RunResults(
        plan.work.path.resolve().name,
        dataset.root.name,
        dataset.year,
        split,
        get_default_protocol(dataset.year),
        selection.scored_classes,
        selection.scored_images,
        detections,
        baseline,
        collect_method_settings(plan),
        read_score_threshold(plan),
        plan.decoding,
        str(plan.work.path),
        get_config_name(plan),
    )
