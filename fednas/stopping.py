"""Ctrl-C and SIGTERM raise one exception here.

Lightning neither swallows that exception nor turns it into exit code 0.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """The process was told to stop, by Ctrl-C or SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        """Note the exit code that a shell reports for the signal of that number."""
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


@contextmanager
def stop_on_signals() -> Iterator[Callable[[], None]]:
    """Raise `Stopped` when Ctrl-C or SIGTERM arrives inside the block.

    Yields:
        A function that raises `Stopped` if a signal has arrived. Call it now and then, because
        Python drops an exception that is raised inside a destructor.
    """
    received: list[int] = []

    def check() -> None:
        """Raise `Stopped` if a signal has arrived."""
        if received:
            raise Stopped(received[0])

    def stop(signal_number: int, _: object) -> None:
        """Handle a signal: record its number and raise `Stopped`."""
        received.append(signal_number)
        check()

    in_main_thread = threading.current_thread() is threading.main_thread()
    handled = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, stop) for number in handled}
    try:
        yield check
    except Exception:
        check()  # some libraries wrap whatever is raised inside them
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
