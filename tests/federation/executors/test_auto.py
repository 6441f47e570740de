import itertools
import os
from collections import UserList
from types import SimpleNamespace

import pytest
import torch

from fednas.federation.channel import Channel
from fednas.federation.executors import auto, devices, resources
from fednas.federation.executors.base import Workload
from fednas.models.levels.fused import threads
from fednas.seeding import CPU
from tests import pretend_gpu
from tests.federation.bench import SMALL_NETWORK, Bench
from tests.federation.executors import misbehaving, workers
from tests.runs import SMALL_SEARCH, outcome

GIGABYTE = 2**30
SHORT = *SMALL_NETWORK, "rounds=1"


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, a clock on which every task takes the same time, and pools that only count."""
    sizes = UserList()

    class CountedPool:
        ready = True

        def __init__(self, workload, size):
            sizes.append(size)
            sizes.kernel_threads, self.worker = workload.kernel_threads, workload.worker()

        def execute(self, envelopes):
            return (self.worker.perform(each.message) for each in envelopes)

        def close(self):
            pass

    def set_up(task_seconds, gigabytes=100, pool=CountedPool, idle=8):
        clock = SimpleNamespace(perf_counter=itertools.count(step=task_seconds).__next__)
        monkeypatch.setattr(auto, "time", clock)
        monkeypatch.setattr(auto, "Pool", pool)
        monkeypatch.setattr(resources, "cores", lambda: 8)
        monkeypatch.setattr(resources, "idle_cores", lambda: idle)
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
    run(*SHORT, "executor=auto", *overrides)
    assert started == pools


def test_starting_here_then_moving_to_workers_changes_no_bit(run, machine, tmp_path):
    inline = run(*workers.SITES, *SMALL_NETWORK, out="a")
    machine(60, pool=lambda *_: SimpleNamespace(ready=True, execute=execute, close=tuple))
    execute = workers.pool().execute
    deeds = *SMALL_NETWORK, *misbehaving.overrides(tmp_path)
    moved = workers.run_on_worker(tmp_path / "b", *deeds, "executor=auto")
    assert {os.getpid()} < misbehaving.trainers(tmp_path)
    assert moved.results["state_sha256"] == inline.results["state_sha256"]


def test_a_run_that_is_known_to_be_long_starts_its_workers_at_once(machine, tmp_path):
    started, bench = machine(0), Bench(tmp_path, *SHORT)
    with auto.Auto().start(Workload(bench.worker.holdings, CPU, 1, 3, seconds=60)) as execute:
        assert all(Channel(execute, bench.roster).ask(bench.trainings()))
    assert started == [3]


@pytest.mark.parametrize(("idle", "each"), [(8, 2), (5, 1), (-3, 1)])
def test_workers_share_the_idle_cores(run, machine, idle, each):
    started = machine(60, idle=idle)
    run(*SHORT, "executor=auto")
    assert (started, started.kernel_threads) == ([3], each)


def test_a_lone_client_gets_the_spare_cores_and_no_bit_changes(run, machine, monkeypatch):
    search = *SMALL_SEARCH, "mode=personalized", "clients_per_round=1"
    inline, recruited, recruit = run(*search, out="a"), set(), threads._recruit
    machine(60, idle=2)
    monkeypatch.setattr(threads, "_recruit", lambda count: (recruited.add(count), recruit(count)))
    assert outcome(run(*search, "executor=auto", out="b")) == outcome(inline)
    assert recruited == {1}


@pytest.mark.parametrize(
    ("gpus", "free", "pools"), [(1, 16, [6]), (1, 7, [3]), (2, 4.5, [4]), (1, 3, [])]
)
def test_a_gpu_takes_as_many_workers_as_its_memory_holds(
    run, machine, monkeypatch, tmp_path, gpus, free, pools
):
    """A worker needs 1.25 GB for its tensors, and 0.78 GB for CUDA."""
    started = machine(60)
    monkeypatch.setattr(devices, "fault_of", lambda device: None)
    pretend_gpu.everywhere(monkeypatch, tmp_path, gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIGABYTE, 16 * GIGABYTE))
    run(*SHORT, "executor=auto", "device=cuda", "partition.clients=6", "partition=iid")
    assert started == pools
