"""An asyncio event loop on a background thread, for the network.

A long step of training or averaging on the main thread must not hold up heartbeats and transfers.
"""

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


class BackgroundTask:
    """A handle by which the main thread waits for a coroutine on the background thread."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the coroutine's result or error. Raise TimeoutError after `timeout` seconds."""
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        while not self._future.done() and time.monotonic() < give_up_at:
            wait([self._future], WAKE_SECONDS)
        return self._future.result(timeout=0)


Submit = Callable[[Coroutine[Any, Any, Any]], BackgroundTask]


@contextmanager
def background_loop() -> Iterator[Submit]:
    """Run an event loop on a thread, and yield the function that starts a coroutine on it.

    As the block ends, all its coroutines are cancelled and the thread stops.
    """
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_log_unless_connection_error)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def submit(coroutine: Coroutine[Any, Any, Any]) -> BackgroundTask:
        """Start a coroutine on the background thread, without waiting for it."""
        return BackgroundTask(asyncio.run_coroutine_threadsafe(coroutine, loop))

    try:
        yield submit
    finally:
        submit(_cancel_other_tasks()).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _log_unless_connection_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error that asyncio reports as unhandled, unless it is a broken connection.

    That is reported by whoever waits on the connection, and asyncio would add a traceback.
    """
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


async def _cancel_other_tasks() -> None:
    """Cancel all other tasks on this event loop, and wait a few seconds for them to end."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=5)
