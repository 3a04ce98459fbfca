"""Writes a failure's files. A logdir may stall, as NFS does, and it must still be reported."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_LONGEST_SECONDS = 10

_T = TypeVar("_T")

# An `opener` for a file with the user's data.
for_owner_only = functools.partial(os.open, mode=0o600)


def in_time(work: Callable[[], _T], seconds: float = _LONGEST_SECONDS) -> _T:
    """Raises TimeoutError if it takes too long, and then leaves it running."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    # An executor's thread would be joined at exit.
    thread = threading.Thread(target=run, name="healthpill-disk", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python is exiting.
        return work()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"the logdir did not answer in {seconds} seconds")
    return result.result()
