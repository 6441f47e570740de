"""The program that a worker process of `executor=processes` runs.

It reads pickled tasks from its standard input, writes the answers to its standard output, and ends
when its parent, the run's own process, does. Nothing heavy is imported at the top, so that it
watches its parent from the start.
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
    """Pickle `content` into a pipe between a worker and its parent, and flush the pipe."""
    pickle.dump(content, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    """Set up a worker, and answer the parent's tasks until the parent ends.

    The device's name is `sys.argv[1]`. The parent first sends the pickled workload. Then each task
    is a header and a payload, and each reply is the answer and the CPU seconds that it took.
    """
    # Lightning would put off a SIGTERM that had no handler, or lose it.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from_parent, to_parent = _take_pipes()
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(from_parent, inbox), daemon=True).start()
    with lasting_imports():
        import torch

        from fednas.federation.executors.base import answer_or_error, worker_from
        from fednas.site.messages import Message

    worker = worker_from(inbox.get(), torch.device(sys.argv[1]))
    payload = b""
    with suppress(BrokenPipeError):
        to_parent.write(READY)
        to_parent.flush()
        while True:
            header, new_payload = inbox.get()
            if new_payload:  # otherwise this task shares the last one's
                payload = new_payload
            started = time.process_time()
            answer = answer_or_error(worker, Message(header, payload))
            send(to_parent, (answer, time.process_time() - started))
    os._exit(0)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Return private copies of standard input and output, the pipes from and to the parent.

    The standard streams are redirected, so that a learner's `print` goes to standard error.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


def _listen(from_parent: IO[bytes], inbox: SimpleQueue[Any]) -> None:
    """Unpickle what the parent sends into `inbox`, and end this process when the pipe closes.

    The system closes the pipe however the parent ends, even by SIGKILL.
    """
    try:
        while True:
            inbox.put(pickle.load(from_parent))
    finally:
        os._exit(0)
