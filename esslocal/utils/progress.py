"""Progress reporting for long loops."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta

from esslocal.utils.errors import log

_LOG_INTERVAL_SECONDS = 30
"""The interval between progress lines when standard error is not a terminal."""


def show_progress[Item](
    title: str, items: Iterable[Item], total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, with a progress bar on a terminal and periodic log lines elsewhere."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if total != 0 and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        yield from tqdm(items, title, total, leave=False)
        return
    start_time = last_log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS and count != total:
            eta = timedelta(seconds=round((now - start_time) / count * ((total or 0) - count)))
            log.info("%s: %d%s", title, count, f" of {total}, {eta} remaining" if total else "")
            last_log_time = now
