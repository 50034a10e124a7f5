"""Parallel execution, in local processes or on a Dask cluster, with one library thread per task."""

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from esslocal.utils.errors import InputError
from esslocal.utils.process import limit_threads, reduce_garbage_collection
from esslocal.utils.progress import show_progress

_BATCH_SIZE = 16
"""Items per task. Smaller batches give the first results sooner, and cost more messages."""
_NO_WORKER_TIMEOUT_SECONDS = 60
"""How long a Dask cluster may have no worker. Restarting a worker takes far less."""


class Workers(NamedTuple):
    """The compute resources of a command. Tasks are picklable callables with no arguments."""

    jobs: int | None = None
    """The number of cores to use; all by default."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose cluster replaces the local processes."""
    device: str = "auto"

    @property
    def core_count(self) -> int:
        import joblib

        return self.jobs or int(joblib.cpu_count())

    def count_cluster_threads(self) -> int:
        """Count the threads of all workers of the Dask cluster, which `scheduler` must name."""
        with _connect_to_cluster(self.scheduler or "") as client:
            return int(sum(client.nthreads().values()))

    def use_all_threads(self) -> AbstractContextManager[None]:
        """Return a context in which this process's libraries use `core_count` threads."""
        return limit_threads(self.core_count)

    def run_tasks(self, title: str, tasks: Sequence[Callable[[], None]]) -> None:
        """Run `tasks` in any order, showing progress under `title`."""
        list(self.map_tasks(title, tasks, ordered=False))

    def map_tasks[Result](
        self,
        title: str,
        tasks: Sequence[Callable[[], Result]],
        ordered: bool = True,
        quiet: bool = False,
    ) -> Iterator[Result]:
        """Yield the results of `tasks` as they become available, in order if `ordered`.

        Progress is shown under `title` unless `quiet`. A single local task runs in this process.
        """
        if tasks and self.scheduler:
            results = _run_on_cluster(self.scheduler, title, tasks)
        elif len(tasks) > 1 and self.core_count > 1:
            results = _run_in_processes(self.core_count, title, tasks, ordered)
        else:
            results = (_run_single_threaded(task) for task in tasks)
        return results if quiet else show_progress(title, results, len(tasks))

    def map_batches[Item, Result](
        self,
        title: str,
        function: Callable[[Sequence[Item]], Iterable[Result]],
        items: Sequence[Item],
    ) -> Iterator[Result]:
        """Call `function` on batches of `items`, and yield all of its results in order."""
        starts = range(0, len(items), _BATCH_SIZE)
        tasks = [partial(_run_batch, function, items[i : i + _BATCH_SIZE]) for i in starts]
        return chain.from_iterable(self.map_tasks(title, tasks))

    def map_items[Item, Result](
        self, title: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order."""
        return self.map_batches(title, partial(map, function), items)


def _run_batch[Batch, Result](
    function: Callable[[Batch], Iterable[Result]], batch: Batch
) -> list[Result]:
    return list(function(batch))


def _run_in_processes[Result](
    process_count: int, title: str, tasks: Sequence[Callable[[], Result]], ordered: bool
) -> Iterator[Result]:
    import joblib
    from joblib.externals.loky import BrokenProcessPool

    with joblib.parallel_config(
        "loky",
        n_jobs=process_count,
        inner_max_num_threads=1,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
    ):
        return_as = "generator" if ordered else "generator_unordered"
        parallel = joblib.Parallel(return_as=return_as, batch_size=1, max_nbytes=None)
    with _mask_sigint():
        results = parallel(joblib.delayed(_run_single_threaded)(task) for task in tasks)
    try:
        yield from results
    except BrokenProcessPool:
        raise InputError(
            f"{title}: a worker died, perhaps for lack of memory; run the command again with "
            "fewer --jobs to resume"
        ) from None


def _connect_to_cluster(address: str) -> Any:
    """Return a Dask client of the scheduler at `address`."""
    try:
        from distributed import Client

        return Client(address, timeout=10)
    except ImportError:
        raise InputError(
            '--scheduler needs the dask extra: run pip install ".[dask]" in the checkout'
        ) from None
    except OSError, ValueError:
        raise InputError(
            f"cannot connect to a Dask scheduler at {address}; start one with `dask scheduler`"
        ) from None


def _run_on_cluster[Result](
    address: str, title: str, tasks: Sequence[Callable[[], Result]]
) -> Iterator[Result]:
    client = _connect_to_cluster(address)
    from distributed import KilledWorker

    advice = "give the workers more memory, then run the command again to resume"
    with client:
        futures = deque(client.submit(_run_single_threaded, task, pure=False) for task in tasks)
        last_worker_seen = time.monotonic()
        while futures:
            try:
                with suppress(TimeoutError):
                    yield futures[0].result(timeout=1)
                    futures.popleft()
            except KilledWorker:
                raise InputError(f"{title}: a task keeps killing its worker; {advice}") from None
            except CancelledError:
                raise InputError(
                    f"{title}: lost the connection to the Dask scheduler at {address}"
                ) from None
            if client.nthreads():
                last_worker_seen = time.monotonic()
            if time.monotonic() - last_worker_seen > _NO_WORKER_TIMEOUT_SECONDS:
                raise InputError(f"{title}: the Dask cluster has no workers left; {advice}")


@contextmanager
def _mask_sigint() -> Iterator[None]:
    """Block SIGINT. Workers inherit the mask, so Ctrl-C cannot interrupt one that is starting."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    from joblib.externals.loky.backend import resource_tracker as loky_resource_tracker

    resource_tracker.ensure_running()  # Starting either tracker later would unblock SIGINT.
    loky_resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_pid: int) -> None:
    """Make this worker ignore SIGINT, and exit when its parent does, even after SIGKILL."""
    from joblib.externals.loky import process_executor

    # joblib mistakes a loaded library or a mapped shard for a leak, and would restart the worker.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    reduce_garbage_collection()

    def watch_parent() -> None:
        _wait_for_parent_exit(parent_pid)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()


def _wait_for_parent_exit(parent_pid: int) -> None:
    """Block until the process `parent_pid`, which started this one, has exited.

    On Windows, `os.getppid()` never changes. Elsewhere it changes at once, whereas psutil also
    waits until the parent has been reaped.
    """
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while sys.platform == "win32" or os.getppid() == parent_pid:
            with suppress(psutil.TimeoutExpired):
                parent.wait(timeout=0.2)
                return


def _run_single_threaded[Result](task: Callable[[], Result]) -> Result:
    """Run `task` with one library thread, as sums in k-means and BLAS vary with the count."""
    with limit_threads(1):
        return task()
