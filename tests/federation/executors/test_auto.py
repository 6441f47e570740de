import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from fednas.federation.executors import auto, resources
from fednas.federation.worker import Worker
from tests.federation.executors import misbehaving

GIGABYTE = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, a clock on which every task takes the same time, and pools that only count."""
    sizes = []

    class CountedPool:
        ready = True

        def __init__(self, workload, size):
            sizes.append(size)

        def execute(self, tasks):
            return map(Worker(torch.device("cpu")).perform, tasks)

        def close(self):
            pass

    def set_up(task_seconds, gigabytes=100, pool=CountedPool):
        clock = SimpleNamespace(perf_counter=itertools.count(step=task_seconds).__next__)
        monkeypatch.setattr(auto, "time", clock)
        monkeypatch.setattr(auto, "Pool", pool)
        monkeypatch.setattr(resources, "cores", lambda: 8)
        monkeypatch.setattr(resources, "peak_memory", lambda: GIGABYTE)
        monkeypatch.setattr(resources, "free_memory", lambda: gigabytes * GIGABYTE)
        return sizes

    return set_up


@pytest.mark.parametrize(
    ("task_seconds", "gigabytes", "overrides", "pools"),
    [
        (0.1, 100, [], []),
        (60, 100, [], [3]),
        (60, 3, [], [2]),
        (60, 2, [], []),
        (60, 100, ["clients_per_round=1"], []),
        (60, 100, ["executor.workers=1"], []),
    ],
)
def test_workers_start_only_if_they_help_and_fit(
    run, machine, task_seconds, gigabytes, overrides, pools
):
    started = machine(task_seconds, gigabytes)
    run("baseline=fedavg", "executor=auto", *overrides)
    assert started == pools


def test_trying_a_sample_then_moving_to_workers_changes_no_bit(run, machine, tmp_path):
    long_tasks = "batch_size=2", "partition.clients=2", "partition=iid", "rounds=1"
    inline = run("baseline=fedavg", *long_tasks, out="a")
    machine(60, pool=auto.Pool)
    moved = run(*misbehaving.overrides(tmp_path), *long_tasks, "executor=auto", out="b")
    assert {os.getpid()} < misbehaving.trainers(tmp_path)
    assert moved.results["state_sha256"] == inline.results["state_sha256"]
