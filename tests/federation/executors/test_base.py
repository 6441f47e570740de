from concurrent.futures import Future

import pytest
import torch

from fednas.federation.executors import resources
from fednas.federation.executors.base import Workload, in_order
from fednas.site.drivers import single_devices


@pytest.mark.parametrize("workers", [1, 3])
def test_answers_come_in_order_with_two_a_worker_outstanding(workers):
    submitted = []

    def submit(task):
        submitted.append(task)
        promise = Future()
        promise.set_result(task)
        return promise

    seen = [(answer, len(submitted)) for answer in in_order(submit, range(20), workers)]
    assert seen == [(task, min(20, task + 2 * workers)) for task in range(20)]


@pytest.mark.parametrize(
    ("threads", "tasks", "jobs", "room"),
    [(1, 100, 1, 8), (2, 100, 1, 4), (1, 3, 1, 3), (1, 100, 4, 2), (16, 100, 1, 1), (1, 9, 16, 1)],
)
def test_room_for_workers_on_eight_cores(monkeypatch, threads, tasks, jobs, room):
    monkeypatch.setattr(resources, "cores", lambda: 8)
    monkeypatch.setenv(resources.PARALLEL_JOBS, str(jobs))
    assert Workload(None, torch.device("cpu"), threads, tasks).max_workers() == room


def test_each_gpu_gets_a_worker_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    every, named = (Workload(None, torch.device(name), 1, 10) for name in ("cuda", "cuda:2"))
    assert list(map(str, single_devices(every.device))) == ["cuda:0", "cuda:1", "cuda:2"]
    assert (every.max_workers(), named.max_workers()) == (3, 1)
