"""Ctrl-C and SIGTERM as one exception, which Lightning neither swallows nor turns into exit 0."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


@contextmanager
def stop_on_signals() -> Iterator[Callable[[], None]]:
    """Gives a check to call now and then: Python drops an exception raised in a destructor."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise Stopped(received[0])

    def stop(signal_number: int, _: object) -> None:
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
