"""One real worker for all tests, since a new interpreter takes many seconds."""

import atexit
import shutil
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import pytest

from fednas.federation.executors.base import Workload
from fednas.federation.executors.inline import Inline
from fednas.federation.executors.processes import Pool
from fednas.learners.ditto import Ditto
from fednas.planning.simulation import Simulation
from fednas.seeding import CPU
from fednas.store.stored import StoredRun
from tests import support

# The sites that it serves.
SITES = "dataset.limit=60", "mode=personalized", "partition=iid", "partition.clients=3"
# A learner that the user's script has defined, and that so no worker can import.
ScriptsDitto = type("Own", (Ditto,), {"__module__": "__main__"})


@cache
def workload():
    folder = Path(mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    holdings = Simulation(support.settings(*SITES)).holdings(folder / "run")
    return Workload(holdings, CPU, 1, 3, scripted={"Own": ScriptsDitto})


@cache
def pool():
    atexit.register((started := Pool(workload(), 1)).close)
    return started


def run_on_worker(out, *overrides):
    """A run of `SITES`, which is then moved to `out`."""
    folder = workload().holdings.run
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Inline, "start", lambda *_: nullcontext(pool().execute))
            support.run(folder, *SITES, *overrides)
    finally:
        shutil.move(folder, out)
    return StoredRun(out)


def in_script(monkeypatch, base):
    """The `_target_` of a subclass that the user's script has defined."""
    own = type("Own", (base,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Own", own, raising=False)
    return "baseline._target_=__main__.Own"


def stop_own_cpu_clock(monkeypatch):
    """Any CPU time that a run then records is its workers'."""
    monkeypatch.setattr("fednas.federation.cpu_time.time", SimpleNamespace(process_time=float))
