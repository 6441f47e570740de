"""The real command in a process of its own, which is sent a signal at a chosen moment."""

import multiprocessing
import os
import sys
import threading
from itertools import count

from fednas.cli import main

SLOW_IMPORTS = [__name__, "fednas.running.experiment", "sklearn.datasets", "torch._dynamo"]


def run_until(arguments, log, signal_number, write, delay=None):
    """The exit code of a run that is signalled in its checkpoint write of that number, from 1.

    With a delay, the signal comes that many seconds later, or two writes later if that is sooner.
    """
    context = multiprocessing.get_context("forkserver")  # which imports once for all the runs
    context.set_forkserver_preload(SLOW_IMPORTS)
    moment = signal_number, write, delay
    process = context.Process(target=_run, args=(arguments, dict(os.environ), log, *moment))
    process.start()
    try:
        process.join(300)
        return process.exitcode
    finally:
        process.kill()


def _run(arguments, environment, log, signal_number, write, delay):
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    writes = count(1)

    def watch(event, paths):
        if event != "os.rename" or f"{os.sep}checkpoint{os.sep}" not in str(paths[0]):
            return
        number = next(writes)
        if number == write and delay is not None:
            threading.Timer(delay, os.kill, (os.getpid(), signal_number)).start()
        elif number in (write, write + 2):
            os.truncate(paths[0], os.path.getsize(paths[0]) // 2)  # as if caught halfway
            os.kill(os.getpid(), signal_number)

    sys.addaudithook(watch)
    sys.exit(main(arguments))
