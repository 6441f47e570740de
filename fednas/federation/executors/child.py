"""A worker process's own side: it answers tasks from its standard input, and ends with it.

Nothing heavy is imported at the top, so that the process watches its driver from the start.
"""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from fednas.collector import lasting_imports

READY = b"fednas worker ready\n"


def send(pipe: IO[bytes], content: object) -> None:
    pickle.dump(content, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    # Lightning would put off a SIGTERM that had no handler, or lose it.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from_driver, to_driver = _take_pipes()
    received: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(from_driver, received), daemon=True).start()
    with lasting_imports():
        import torch

        from fednas.federation.executors.base import answer_or_error, worker_from
        from fednas.site.messages import Message

    worker, payload = worker_from(received.get(), torch.device(sys.argv[1])), b""
    with suppress(BrokenPipeError):
        to_driver.write(READY)
        to_driver.flush()
        while True:
            header, new = received.get()
            started = time.process_time()
            answer = answer_or_error(worker, Message(header, payload := new or payload))
            send(to_driver, (answer, time.process_time() - started))
    os._exit(0)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Keep them from a learner's own `print`, which goes to standard error instead."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


def _listen(pipe: IO[bytes], received: SimpleQueue[Any]) -> None:
    """The system closes the pipe however the driver ends, even by SIGKILL."""
    try:
        while True:
            received.put(pickle.load(pipe))
    finally:
        os._exit(0)
