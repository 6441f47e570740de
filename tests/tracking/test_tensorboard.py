import pytest

from fednas.tracking.tensorboard import TensorBoard
from tests.report.made_up import make_run


def test_a_resumed_run_has_each_round_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for rounds in (2, 4):
        made = make_run(tmp_path, rounds=rounds)
        with TensorBoard().track(tmp_path, made.config) as tracker:
            tracker.log_round("train", made.metrics[-1])
    stored = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [(each.step, each.value) for each in stored.Scalars("train/val_accuracy")]
    assert found == [(row["round"], pytest.approx(row["val_accuracy"])) for row in made.metrics]
