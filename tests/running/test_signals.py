"""Real processes, stopped and killed."""

import os
import signal

import numpy as np
import pytest

from fednas.stopping import Stopped, stop_on_signals
from tests import support
from tests.methods import CELLS, LINEAR
from tests.runs import FEDAVG, outcome, tasks_performed
from tests.victim import run_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

DITTO = ("mode=personalized", "baseline=ditto", "rounds=4", "clients_per_round=2", "eval_every=3")
DITTO += (LINEAR[-1], "dataset.limit=60")


@pytest.fixture
def signalled(tmp_path):
    def attempt(overrides, *moment):
        arguments = support.tiny(*overrides, f"out={tmp_path / 'run'}")
        code = run_until(arguments, tmp_path / "log", *moment)
        return code, (tmp_path / "log").read_text(encoding="utf-8")

    return attempt


def test_a_run_killed_again_and_again_ends_with_the_same_bits(signalled, run, tmp_path):
    rng, torn = np.random.default_rng(0), 0
    for attempt in range(40):
        write, delay = int(rng.integers(2, 7)), rng.uniform(0, 0.03) if attempt % 2 else None
        code, log = signalled(DITTO, signal.SIGKILL, write, delay)
        if code != -signal.SIGKILL:
            break
        torn += any((tmp_path / "run" / "checkpoint").rglob("*.partial"))
    assert code == 0, log
    assert torn > 0
    assert "damaged" not in log
    assert "Continuing the train after round" in log
    assert outcome(run(*DITTO)) == outcome(run(*DITTO, out="unbroken"))
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_a_search_killed_under_the_process_executor_ends_with_the_same_bits(
    signalled, run, finished
):
    """It is killed in its last round, so a worker process has done a part of every stage."""
    code, log = signalled([*CELLS, "executor=processes", "executor.workers=1"], signal.SIGKILL, 16)
    assert code == -signal.SIGKILL, log
    with tasks_performed() as tasks:
        resumed = run(*CELLS)
    assert outcome(resumed) == outcome(finished(*CELLS))
    assert {(task.stage, task.round) for task in tasks} == {("train", 2)}


@pytest.mark.parametrize(
    ("number", "delay", "overwrite", "advice"),
    [
        (signal.SIGINT, 0.01, "false", "Run the same command again to continue"),
        (signal.SIGTERM, None, "true", "run the same command without overwrite=true"),
    ],
)
def test_a_stopped_run_fails_and_says_how_to_continue(
    signalled, run, finished, number, delay, overwrite, advice
):
    overrides = *FEDAVG, "rounds=4"
    code, log = signalled([*overrides, f"overwrite={overwrite}"], number, 3, delay)
    assert code == 128 + number
    assert advice in log
    assert "Traceback" not in log
    assert outcome(run(*overrides)) == outcome(finished(*overrides))


def swallowed_signal():
    with pytest.raises(Stopped):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_a_library_swallows_is_found_by_the_next_check():
    with stop_on_signals() as check:
        check()
        swallowed_signal()
        with pytest.raises(Stopped):
            check()


def test_a_signal_that_a_library_wraps_is_still_a_stop():
    def wrap():
        swallowed_signal()
        raise ImportError

    with pytest.raises(Stopped), stop_on_signals():
        wrap()
