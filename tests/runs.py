"""Ways to watch, break and compare runs."""

import logging
from contextlib import contextmanager
from dataclasses import replace

import pytest

from fednas.planning import simulation
from fednas.site.messages import Work
from fednas.site.training import Train
from fednas.site.worker import Worker

# Three candidates and one cell make a search step several times cheaper.
SMALL_SEARCH = ("search.candidates=[none,skip_connect,dil_conv_3x3]", "dataset.limit=60")
FEDAVG = ("baseline=fedavg", "dataset.limit=60")
TIMES = ("seconds", "cpu_seconds", "latency_ms")
KEYED = ("data",)  # an origin's checksums, which depend on a secret in the cache


class Crash(BaseException):
    """Ends a run as a power cut would, wherever it is raised."""


@contextmanager
def warnings_given():
    """The command line turns propagation off, so pytest's `caplog` would miss them."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fednas").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("fednas").removeHandler(handler)


@contextmanager
def tasks_performed(crash_at=None):
    """Lists the tasks of inline runs. The training task of that number, from 0, crashes."""
    tasks, answer = [], Worker.answer

    def watched(worker, task, arrays):
        if isinstance(task, Train) and len(rounds_trained(tasks)) == crash_at:
            raise Crash
        if isinstance(task, Work):
            tasks.append(task)
        return answer(worker, task, arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "answer", watched)
        yield tasks


@contextmanager
def models_met():
    """Lists each task of inline runs with the global model that its learner was handed."""
    met, visit = [], Worker.prepare_job

    def watched(worker, task, arrays):
        found = visit(worker, task, arrays)
        met.append((task, found[0].shared))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "prepare_job", watched)
        yield met


def change_tests(monkeypatch, changed):
    """From now on, `changed(client)` gives each client's test images."""
    deal = simulation.make_federation

    def dealt(*arguments):
        federation = deal(*arguments)
        clients = tuple(replace(each, test=changed(each)) for each in federation.clients)
        return replace(federation, clients=clients)

    monkeypatch.setattr(simulation, "make_federation", dealt)


def rounds_trained(tasks):
    return [task.round for task in tasks if isinstance(task, Train)]


def outcome(run):
    """All that equal runs have in common: everything but the time taken."""
    return timeless(run.results), (run.folder / "metrics.csv").read_text(encoding="utf-8")


def timeless(value):
    if isinstance(value, list):
        return list(map(timeless, value))
    if not isinstance(value, dict):
        return value
    return {key: timeless(each) for key, each in value.items() if key not in TIMES + KEYED}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stamps(folder):
    """Any write changes these, even of a file that is removed again."""
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
