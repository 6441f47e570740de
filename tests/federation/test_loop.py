from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fednas.federation import loop
from fednas.federation.loop import conclude, federate
from fednas.federation.tasks import Train
from fednas.federation.worker import Worker
from fednas.planning.clients import load_federation
from fednas.planning.plan import Plan
from fednas.seeding import CPU
from tests import support
from tests.runs import FEDAVG


def phase_of(*overrides):
    settings = support.settings(*FEDAVG, *overrides)
    return Plan(settings, load_federation(settings)).first_stage().phase


def states(phase, meddle=lambda task, update: update):
    worker = Worker(CPU)

    def execute(tasks):
        for task in tasks:
            answer = worker.perform(task)
            yield meddle(task, answer) if isinstance(task, Train) else answer

    rounds = list(federate(phase.initial_state(), phase, execute, None))
    return [*rounds[:-1], conclude(rounds[-1], phase, execute, None)]


def poisoned(update, value=np.nan):
    flat = update.shared.flat.clone()
    flat[-1] = value
    return replace(update, shared=update.shared.with_values(flat))


def test_fedavg_with_one_full_batch_step_equals_one_centralised_step():
    phase = phase_of("rounds=1", "batch_size=1000", "clip=null", "lr=0.5", "weight_decay=0")
    shards = [client.train for client in phase.federation.clients]
    assert len({len(shard) for shard in shards}) > 1
    rows = np.concatenate([shard.rows for shard in shards])
    images = torch.tensor(phase.federation.images.pixels.open()[rows]) / 127.5 - 1
    labels = torch.tensor(np.concatenate([shard.labels for shard in shards]))
    network = phase.blueprints[0].build().network
    loss = F.cross_entropy(network(images), labels)
    loss.backward()
    (state,) = states(phase)
    for name, weight in network.named_parameters():
        step = weight.detach() - state.latest.shared[name]
        torch.testing.assert_close(step, 0.5 * weight.grad, rtol=1e-3, atol=1e-7)
    assert state.history[0]["train_loss"] == pytest.approx(loss.item())


def test_sampled_clients_start_from_the_global_model_largest_first():
    phase, seen = phase_of("clients_per_round=2", "rounds=3"), []
    rounds = states(phase, lambda task, update: seen.append(task) or update)
    for before, after in zip([phase.initial_state(), *rounds], rounds, strict=False):
        larger, smaller = (task for task in seen if task.round == after.round)
        assert len(larger.client.train) >= len(smaller.client.train)
        assert larger.shared.sha256() == smaller.shared.sha256() == before.latest.shared.sha256()
        size = 2 * 4 * len(before.latest.shared.flat)
        assert after.history[-1]["bytes_up"] == after.history[-1]["bytes_down"] == size


@pytest.mark.parametrize(
    ("overrides", "scored", "selected"),
    [
        (["select=accuracy"], [1, 2, 3, 4, 5], 2),  # the earlier of two equals
        (["select=balanced_accuracy"], [1, 2, 3, 4, 5], 3),
        (["select=last"], [1, 2, 3, 4, 5], 5),
        (["eval_every=3"], [3, 5], 5),
    ],
)
def test_validation_picks_the_round(monkeypatch, overrides, scored, selected):
    def evaluate(snapshot, *_):
        return {
            "val_accuracy": [0.1, 0.9, 0.2, 0.9, 0.3][snapshot.round - 1],
            "val_balanced_accuracy": float(snapshot.round == 3),
            "test_accuracy": float(snapshot.round == 1),
        }

    monkeypatch.setattr(loop, "evaluate", evaluate)
    rounds = states(phase_of("rounds=5", "clients_per_round=1", *overrides))
    assert [row["round"] for row in rounds[-1].history if "val_accuracy" in row] == scored
    assert rounds[-1].selected.snapshot is rounds[selected - 1].latest


@pytest.mark.parametrize(
    "spoil", [poisoned, lambda u: poisoned(u, -np.inf), lambda u: replace(u, loss=np.nan)]
)
def test_an_update_that_is_not_finite_is_left_out_and_reported(spoil):
    sound = []

    def meddle(task, update):
        return spoil(update) if task.client.id == "1" else sound.append(update) or update

    (state,) = states(phase_of("rounds=1"), meddle)
    expected = np.average([u.shared.flat for u in sound], 0, [u.images for u in sound])
    np.testing.assert_allclose(state.latest.shared.flat, expected, rtol=1e-6)
    assert (state.history[0]["left_out"], state.diverged) == (["1"], False)


@pytest.mark.parametrize(
    ("sampled", "bad_rounds", "last", "diverged"),
    [(3, {2}, 2, True), (1, {1, 2, 4, 5}, 5, False), (1, {2, 3, 4}, 4, True)],
)
def test_a_run_gives_up_when_all_fail_or_three_samples_in_a_row(
    sampled, bad_rounds, last, diverged
):
    phase = phase_of("rounds=5", f"clients_per_round={sampled}", "eval_every=9")
    *_, before, state = states(phase, lambda t, u: poisoned(u) if t.round in bad_rounds else u)
    assert (state.round, state.diverged) == (last, diverged)
    assert state.latest.shared.sha256() == before.latest.shared.sha256()
