"""Executes many runs on one cache, concurrently where possible, and isolates their failures."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from esslocal.detectors.registry import find_family
from esslocal.pipeline.cache import wait_for_lock
from esslocal.pipeline.plan import Plan
from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.stage_inputs import STAGE_NAMES, collect_stage_inputs
from esslocal.pipeline.stages import run_stages
from esslocal.pipeline.workdir import RunOptions, lock_work_directory
from esslocal.pipeline.workers import Workers
from esslocal.settings import Config
from esslocal.utils.errors import InputError, log
from esslocal.utils.native_errors import describe_out_of_memory


class RunRequest(NamedTuple):
    """A run to bring up to date."""

    path: Path
    """The absolute path of its work directory."""
    options: RunOptions
    """They replace the directory's saved options, and must name a shared cache."""
    config: Config
    """The config that `options` resolve to."""


class RunOutcome[Result](NamedTuple):
    """What became of a `RunRequest`."""

    path: Path
    result: Result | None = None
    error: str | None = None
    """Why the run failed."""
    read_errors: Sequence[str] = ()
    """A message for each image that was skipped as unreadable."""
    warnings: Sequence[str] = ()


def execute_runs[Result](
    requests: Sequence[RunRequest], evaluate: Callable[[Plan], Result], workers: Workers
) -> Iterator[RunOutcome[Result]]:
    """Run the stale stages of each request, and yield its outcome as soon as it is available.

    The picklable `evaluate` computes the result of a finished run. One run for each distinct input
    of `extract`, then one for each of `codebook`, precede the others. The cache's locks alone would
    prevent repeated work, but the runs that waited for them would leave their cores idle.
    """
    extract_leaders = _select_distinct(requests, "extract")
    codebook_leaders = _select_distinct(requests, "codebook") or extract_leaders
    if len(extract_leaders) < len(codebook_leaders):  # A failure recurs below, and is reported.
        list(_execute_batch(extract_leaders, None, workers))
    yield from _execute_batch(codebook_leaders, evaluate, workers)
    leader_paths = {request.path for request in codebook_leaders}
    others = [request for request in requests if request.path not in leader_paths]
    yield from _execute_batch(others, evaluate, workers)


def _select_distinct(requests: Sequence[RunRequest], stage: str) -> list[RunRequest]:
    """Select the first request for each distinct input of `stage`, if its family has that stage."""
    request_by_key = dict[str, RunRequest]()
    for request in requests:
        if inputs := collect_stage_inputs(stage, request.config, {}):
            request_by_key.setdefault(compute_key(inputs), request)
    return list(request_by_key.values())


def _execute_batch[Result](
    requests: Sequence[RunRequest], evaluate: Callable[[Plan], Result] | None, workers: Workers
) -> Iterator[RunOutcome[Result]]:
    """Execute each request as one task if that fills the workers, and else one at a time."""
    pending = {request.path: request for request in requests}
    if job_count := _count_jobs_per_task(requests, workers):
        task_workers = Workers(job_count, None, workers.device)
        tasks = [partial(_execute_run, request, evaluate, task_workers) for request in requests]
        try:
            for outcome in workers.map_tasks("sweep", tasks, ordered=False, quiet=True):
                del pending[outcome.path]
                yield outcome
        except InputError as error:  # A worker died, and any of the runs may be the cause.
            log.warning("%s; continuing with one run at a time", str(error).partition(";")[0])
    for request in pending.values():
        log.info("%s: starting", request.path.name)
        yield _execute_run(request, evaluate, workers)


def _count_jobs_per_task(requests: Sequence[RunRequest], workers: Workers) -> int | None:
    """Count each run's cores if the runs are concurrent tasks. None runs them in this process."""
    is_parallel = all(find_family(request.config.family).parallel_runs for request in requests)
    if workers.scheduler and requests:
        # From this process, only the tasks of a family with `parallel_runs` would fill the cluster.
        return None if is_parallel and len(requests) < workers.count_cluster_threads() else 1
    if is_parallel and min(len(requests), workers.core_count) > 1:
        return -(-workers.core_count // len(requests))
    return None


def _execute_run[Result](
    request: RunRequest, evaluate: Callable[[Plan], Result] | None, workers: Workers
) -> RunOutcome[Result]:
    """Run all stages and `evaluate` or, if that is None, only `extract`."""
    path, cache_directory = request.path, Path(request.options.cache or "")
    try:
        with (
            _capture_warnings() as warnings,
            # A cluster may still be executing this run for a sweep that was killed.
            wait_for_lock(cache_directory, compute_key(ascii(path)), path.name),
            lock_work_directory(path) as work,
        ):
            work.state.options = copy.deepcopy(request.options)
            plan = Plan(work, request.config)
            read_errors = run_stages(plan, STAGE_NAMES if evaluate else ["extract"], workers)
            result = evaluate(plan) if evaluate else None
        return RunOutcome(path, result, None, read_errors, warnings)
    except InputError as error:
        return RunOutcome(path, error=str(error))
    except Exception as error:
        message = describe_out_of_memory(error) or f"{type(error).__name__}: {error}"
        return RunOutcome(path, error=message)


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings instead of logging them, as most recur in every run."""
    messages, thread_id = list[str](), threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if is_captured := record.levelno == logging.WARNING and record.thread == thread_id:
            messages.append(record.getMessage())
        return not is_captured

    log.addFilter(filter_record)
    try:
        yield messages
    finally:
        log.removeFilter(filter_record)
