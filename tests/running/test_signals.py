"""Real processes, stopped and killed."""

import os
import signal

import numpy as np
import pytest

from fednas.stopping import Stopped, stop_on_signals
from tests import support
from tests.runs import FEDAVG, SMALL_SEARCH, outcome
from tests.victim import run_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

SEARCH = (*SMALL_SEARCH, "rounds=4", "retrain.rounds=4", "eval_every=3")
DITTO = ("mode=personalized", "baseline=ditto", "rounds=4", "clients_per_round=2", "eval_every=3")


@pytest.fixture
def signalled(tmp_path):
    def attempt(overrides, *moment):
        arguments = support.tiny(*overrides, f"out={tmp_path / 'run'}")
        code = run_until(arguments, tmp_path / "log", *moment)
        return code, (tmp_path / "log").read_text(encoding="utf-8")

    return attempt


@pytest.mark.parametrize(
    ("overrides", "writes_a_round", "phases"),
    [(SEARCH, 2, ["search", "retrain"]), (DITTO, 4, ["train"])],
    ids=["fednas", "ditto"],
)
def test_a_run_killed_again_and_again_ends_with_the_same_bits(
    signalled, run, tmp_path, overrides, writes_a_round, phases
):
    rng, torn = np.random.default_rng(0), 0
    for attempt in range(40):
        write = int(rng.integers(2, 2 * writes_a_round + 1))
        delay = rng.uniform(0, 0.03) if attempt % 2 else None
        code, log = signalled(overrides, signal.SIGKILL, write, delay)
        if code != -signal.SIGKILL:
            break
        torn += any((tmp_path / "run" / "checkpoint").rglob("*.partial"))
    assert code == 0, log
    assert torn > 0
    assert "damaged" not in log
    assert all(f"Continuing the {phase} after round" in log for phase in phases)
    assert outcome(run(*overrides)) == outcome(run(*overrides, out="unbroken"))
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_a_run_killed_under_the_process_executor_ends_with_the_same_bits(signalled, run):
    rng = np.random.default_rng(1)
    parallel = *DITTO, "executor=processes", "executor.workers=1"
    for delay in (None, rng.uniform(0, 0.03)):
        code, log = signalled(parallel, signal.SIGKILL, int(rng.integers(5, 8)), delay)
        assert code == -signal.SIGKILL, log
    assert "Continuing the train after round 1" in log
    assert outcome(run(*DITTO)) == outcome(run(*DITTO, out="unbroken"))


@pytest.mark.parametrize(
    ("number", "delay", "overwrite", "advice"),
    [
        (signal.SIGINT, 0.01, "false", "Run the same command again to continue"),
        (signal.SIGTERM, None, "true", "run the same command without overwrite=true"),
    ],
)
def test_a_stopped_run_fails_and_says_how_to_continue(
    signalled, run, number, delay, overwrite, advice
):
    overrides = *FEDAVG, "rounds=4"
    code, log = signalled([*overrides, f"overwrite={overwrite}"], number, 3, delay)
    assert code == 128 + number
    assert advice in log
    assert "Traceback" not in log
    assert outcome(run(*overrides)) == outcome(run(*overrides, out="unbroken"))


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
