import os
from types import SimpleNamespace

import psutil
import pytest

from fednas.federation.executors import resources

GIGABYTE = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 100 GB, with the control-group files that the test gives."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(resources.joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIGABYTE))
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "gigabytes"),
    [
        ({}, 100),
        ({"membership": "0::/\n", "memory.max": "max\n"}, 100),
        (
            {
                "membership": "0::/job/step\n",
                "job/step/memory.max": "max\n",
                "job/memory.max": f"{8 * GIGABYTE}\n",
                "job/memory.stat": f"anon {GIGABYTE}\nfile {6 * GIGABYTE}\n",
            },
            7,
        ),
        (
            {
                "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
                "memory/memory.limit_in_bytes": f"{3 * GIGABYTE}\n",
                "memory/memory.stat": f"rss 5\ntotal_rss {GIGABYTE}\n",
            },
            2,
        ),
    ],
)
def test_control_groups_limit_memory(machine, files, gigabytes):
    machine(files)
    assert (resources.cores(), resources.free_memory()) == (64, gigabytes * GIGABYTE)


def test_slurm_limits_cores_and_memory(machine, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "12")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "4096")
    held = psutil.Process().memory_info().rss
    assert resources.cores() == 6
    assert resources.free_memory() == pytest.approx(24 * GIGABYTE - held, rel=0.01)
