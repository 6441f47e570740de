"""A worker process's own side: it answers tasks from its standard input, and ends with it.

Nothing heavy is imported at the top, so that the process watches its driver from the start.
"""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import IO, Any

from fednas.collector import lasting_imports
from fednas.errors import FedNASError
from fednas.federation.executors.packing import portable, unpacked

READY = b"fednas worker ready\n"
LENGTH_BYTES = 8


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(LENGTH_BYTES))
    pipe.write(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    length = int.from_bytes(pipe.read(LENGTH_BYTES))
    message = pipe.read(length)
    if not length or len(message) < length:
        raise EOFError
    return message


def serve(device: str, threads: int, kernel_threads: int = 1) -> None:
    # Lightning would put off a SIGTERM that had no handler, or lose it.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from_driver, to_driver = _take_pipes()
    messages: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(from_driver, messages), daemon=True).start()

    with lasting_imports():
        import torch

        from fednas.federation.worker import Worker

    torch.set_num_threads(threads)
    worker = Worker(torch.device(device), kernel_threads)
    task: Any = None
    with suppress(BrokenPipeError):
        to_driver.write(READY)
        to_driver.flush()
        while True:
            answer: Any
            try:
                task = _next_task(messages.get(), task)
                answer = worker.perform(task)
            except FedNASError as error:
                answer = portable(error)
            send(to_driver, pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
            del answer
    os._exit(0)


def _next_task(message: bytes, last: Any) -> Any:
    """The driver leaves out the fields that it has sent already, such as the global tensors."""
    kind, changes = unpacked(message)
    return kind(**changes) if type(last) is not kind else replace(last, **changes)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Keep them from a learner's own `print`, which goes to standard error instead."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


def _listen(pipe: IO[bytes], messages: SimpleQueue[bytes]) -> None:
    """The system closes the pipe however the driver ends, even by SIGKILL."""
    try:
        while True:
            messages.put(receive(pipe))
    finally:
        os._exit(0)
