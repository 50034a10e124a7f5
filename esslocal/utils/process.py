"""Thread limits, garbage collection and interrupt handling for commands and workers."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_EXIT_TIMEOUT_SECONDS = 1.0
"""The time for cleanup after Ctrl-C. Writes are atomic, so a forced exit after it is safe."""


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit the numerical libraries to `count` threads, including those imported in the block."""
    import cv2
    import threadpoolctl

    with ExitStack() as stack:
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            previous, os.environ[name] = os.environ.get(name), str(count)
            if previous is None:
                stack.callback(os.environ.pop, name, None)
            else:
                stack.callback(os.environ.update, {name: previous})
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        stack.enter_context(threadpoolctl.threadpool_limits(count))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(count)
        yield


def reduce_garbage_collection() -> None:
    """Collect rarely, and not at exit: importing Numba creates many objects and no garbage."""
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Freeze all objects, unless Triton is loaded, which would report its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def ensure_interrupts() -> Iterator[None]:
    """Guarantee that Ctrl-C ends the block, by a forced exit after a timeout if necessary.

    Python discards a `KeyboardInterrupt` raised in a callback from C, as when Numba compiles.
    The library then continues, or fails with another error.
    """
    exit_timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [1])
    exit_timer.daemon = True

    def handle_interrupt(*_: object) -> None:
        sys.unraisablehook = lambda _: None
        if not exit_timer.is_alive():
            exit_timer.start()
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    owns_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if owns_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        if exit_timer.is_alive():
            raise KeyboardInterrupt
        if owns_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
