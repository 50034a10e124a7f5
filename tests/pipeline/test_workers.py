"""Parallel execution and recovery: several jobs, a Dask cluster, signals and a full disk."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import cv2
import psutil
import pytest

from esslocal import load_model
from esslocal.pipeline import cache, localize, shards
from esslocal.pipeline.workers import Workers, _wait_for_parent_exit
from esslocal.utils.errors import InputError
from tests.commands import (
    CLI_COMMAND,
    build_config_options,
    read_result_files,
    run_cli,
    run_pipeline,
)


@pytest.mark.parametrize("config", ["talk", "classic"])
def test_output_does_not_depend_on_jobs(drawn, tmp_path, config):
    outputs = []
    for jobs in (1, 2):
        work = tmp_path / str(jobs)
        overrides = ["ranker.members=2"] * (config == "classic")
        run_pipeline(drawn, work, *overrides, config=config, extra=["--jobs", jobs])
        outputs.append((read_result_files(work), (work / "model.npz").read_bytes()))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("stage", "signal_number"),
    [("extract", signal.SIGKILL), ("codebook", signal.SIGINT), ("train", signal.SIGKILL)],
)
def test_an_interrupted_run_resumes(drawn, finished, tmp_path, stage, signal_number):
    command = [*CLI_COMMAND, "run", drawn, "--work", tmp_path, *build_config_options()]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        next(line for line in process.stderr if line.startswith(f"{stage}: running"))
        process.send_signal(signal_number)
        assert process.wait()
    run_cli("run", "--work", tmp_path, "--jobs", 1)
    assert read_result_files(tmp_path) == read_result_files(finished)


def test_a_worker_that_dies_is_reported():
    with pytest.raises(InputError, match="a worker died"):
        list(Workers(2).map_tasks("dying", [partial(os._exit, 1)] * 2))


def test_a_full_disk_is_reported_and_the_rerun_finishes(drawn, finished, tmp_path, monkeypatch):
    def encode_until_disk_is_full(arrays):
        yield b"partial"
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "_encode_record", encode_until_disk_is_full)
        assert "No space left" in run_pipeline(drawn, tmp_path, status=1).stderr
    assert not list(tmp_path.glob("cache/*/*.partial"))
    run_pipeline(drawn, tmp_path)
    assert read_result_files(tmp_path) == read_result_files(finished)


def test_a_dask_cluster_gives_the_same_results_after_a_worker_is_killed(
    drawn, finished, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    monkeypatch.setattr(cache, "CHUNK_SIZE_RANGE", (2, 2))
    loopback_options = {"host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback_options) as cluster:
        worker_pid = cluster.workers[0].pid

        def kill_worker_midway():
            deadline = time.monotonic() + 60
            while (
                len(list(tmp_path.glob("cache/images-*/*.pack"))) < 3
                and time.monotonic() < deadline
            ):
                time.sleep(0.002)
            os.kill(worker_pid, signal.SIGKILL)

        (killer := threading.Thread(target=kill_worker_midway)).start()
        run_pipeline(drawn, tmp_path, extra=["--scheduler", cluster.scheduler_address])
        killer.join()
        assert cluster.workers[0].pid != worker_pid
        cluster.scheduler.allowed_failures = 0
        with pytest.raises(InputError, match="keeps killing its worker"):
            Workers(None, cluster.scheduler_address).run_tasks("dying", [partial(os._exit, 1)])
    assert read_result_files(tmp_path) == read_result_files(finished)


def test_workers_start_with_sigint_blocked_and_the_caller_is_unaffected():
    get_signal_mask = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [])
    assert all(
        signal.SIGINT in mask for mask in Workers(2).map_tasks("masks", [get_signal_mask] * 2)
    )
    assert signal.SIGINT not in get_signal_mask()
    thread_count = cv2.getNumThreads()
    assert list(Workers(1).map_tasks("threads", [cv2.getNumThreads])) == [1]
    assert cv2.getNumThreads() == thread_count


def test_visualizations_and_rows_do_not_depend_on_jobs(drawn, finished, tmp_path):
    outputs = []
    for jobs in (1, 2):
        options = "--draw", tmp_path / str(jobs), "--evidence", "--jobs", jobs
        rows = run_cli("localize", "--model", finished / "model.npz", drawn, *options).stdout
        outputs.append(
            (rows, {path.name: path.read_bytes() for path in tmp_path.glob(f"{jobs}/*")})
        )
    assert outputs[0] == outputs[1]
    assert len(outputs[0][1]) == 60


def test_a_model_replaced_during_a_run_is_detected(work):
    model_file = localize.ModelFile.from_path(work / "model.npz")
    replace(load_model(model_file.path), about={}).save(work / "model.npz")
    with pytest.raises(InputError, match="changed during the run"):
        localize.load_cached_model(model_file)


def test_the_exit_of_a_parent_is_detected_although_getppid_is_constant(monkeypatch):
    with psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        monkeypatch.setattr(os, "getppid", lambda: parent.pid)
        watcher = threading.Thread(target=_wait_for_parent_exit, args=[parent.pid], daemon=True)
        watcher.start()
        watcher.join(0.5)
        assert watcher.is_alive()
        parent.kill()
    watcher.join(60)
    assert not watcher.is_alive()
    _wait_for_parent_exit(parent.pid)  # A parent that exited before the worker started.
