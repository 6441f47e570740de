import pytest
import torch

from tests.learners.plain import training


def torchs_cosine(steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.025)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0.001)
    for _ in range(steps):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("other", [1, 3])
def test_the_cosines_equal_torchs(other):
    by_epoch = training(lr=0.025, schedule="cosine", local_epochs=5)
    by_round = training(lr=0.025, schedule="cosine_rounds", rounds=5, local_epochs=5)
    expected = pytest.approx(list(torchs_cosine(5)))
    assert [by_epoch.learning_rate(other, epoch) for epoch in range(5)] == expected
    assert [by_round.learning_rate(round, other) for round in range(1, 6)] == expected


def test_a_rate_below_the_floor_is_never_raised():
    assert training(lr=1e-4, schedule="cosine").learning_rate(1, 1) == 1e-4


def test_progress_runs_from_0_to_1():
    assert [training(rounds=3).progress(round) for round in (1, 2, 3)] == [0, 0.5, 1]
    assert training(rounds=1).progress(1) == 0
