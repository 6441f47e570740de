"""A thread for the network, which a long step of training or averaging must not hold up."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

# On Windows, Ctrl-C does not end a wait for another thread, so no single wait is longer than this.
WAKE_SECONDS = 0.2


class Job:
    """A coroutine that runs on the network's thread."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def result(self, timeout: float | None = None) -> Any:
        """Wait for its result. Raise its error, or TimeoutError after `timeout` seconds."""
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        while not self._future.done() and time.monotonic() < give_up_at:
            wait([self._future], WAKE_SECONDS)
        return self._future.result(timeout=0)


Submit = Callable[[Coroutine[Any, Any, Any]], Job]


@contextmanager
def background_loop() -> Iterator[Submit]:
    """Run an event loop in a thread, and give the function that starts a coroutine on it."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_log_unless_of_connection)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def submit(coroutine: Coroutine[Any, Any, Any]) -> Job:
        return Job(asyncio.run_coroutine_threadsafe(coroutine, loop))

    try:
        yield submit
    finally:
        submit(_cancel_other_tasks()).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _log_unless_of_connection(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # A broken connection is reported by whoever waits on it. asyncio would add a traceback.
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=5)
