import pytest

from tests.runs import FEDAVG, Crash, tasks_performed


def test_a_resumed_run_has_each_round_once(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    overrides = *FEDAVG, "rounds=3", "logger=tensorboard"
    with tasks_performed(crash_at=7), pytest.raises(Crash):
        run(*overrides)
    done = run(*overrides)
    stored = events.EventAccumulator(str(done.folder / "tensorboard")).Reload()
    found = [(each.step, each.value) for each in stored.Scalars("train/train_loss")]
    assert found == [(row["round"], pytest.approx(row["train_loss"])) for row in done.metrics]
