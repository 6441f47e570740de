import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fednas.federation.federated import Federated
from fednas.site.messages import Message, packed
from fednas.site.training import Train, Update
from tests.federation.bench import SMALL_NETWORK, Bench, vector, with_arrays
from tests.runs import FEDAVG

DIVERGED = Message(Update(finite=False).model_dump_json().encode(), packed({}))


def poisoned(answer, value=np.nan):
    return with_arrays(answer, lambda flat: np.append(flat[:-1], np.float32(value)))


def test_fedavg_with_one_full_batch_step_equals_one_centralised_step(tmp_path):
    one_step = "rounds=1", "batch_size=1000", "clip=null", "lr=0.5", "weight_decay=0"
    bench = Bench(tmp_path, *FEDAVG, *one_step)
    federation = bench.sites.federation
    shards = [client.train for client in federation.clients]
    assert len({len(shard) for shard in shards}) > 1
    rows = np.concatenate([shard.rows for shard in shards])
    images = torch.tensor(federation.images.pixels.open()[rows]) / 127.5 - 1
    labels = torch.tensor(np.concatenate([shard.labels for shard in shards]))
    network = bench.stage.blueprints[0].build().network
    loss = F.cross_entropy(network(images), labels)
    loss.backward()
    (state,) = bench.states()
    for name, weight in network.named_parameters():
        step = weight.detach() - state.latest.shared[name]
        torch.testing.assert_close(step, 0.5 * weight.grad, rtol=1e-3, atol=1e-7)
    assert state.history[0]["train_loss"] == pytest.approx(loss.item())


def test_sampled_clients_start_from_the_global_model_largest_first(tmp_path):
    bench = Bench(tmp_path, *SMALL_NETWORK, "clients_per_round=2", "rounds=3")
    rounds = bench.states()
    trainings = [each for each in bench.crossed if isinstance(each.task, Train)]
    for before, after in zip([bench.stage.initial_state(), *rounds], rounds, strict=False):
        pair = [each for each in trainings if each.task.round == after.round]
        larger, smaller = (bench.roster.clients[each.task.site] for each in pair)
        assert larger.train >= smaller.train
        for each in pair:
            np.testing.assert_array_equal(vector(each.down), before.latest.shared.flat)


@pytest.mark.parametrize(
    ("overrides", "scored", "selected"),
    [
        (["select=accuracy"], [1, 2, 3, 4, 5], 2),  # the earlier of two equals
        (["select=balanced_accuracy"], [1, 2, 3, 4, 5], 3),
        (["select=last"], [1, 2, 3, 4, 5], 5),
        (["eval_every=3"], [3, 5], 5),
    ],
)
def test_validation_picks_the_round(monkeypatch, tmp_path, overrides, scored, selected):
    def scores(_, state, line):
        return {
            "val_accuracy": [0.1, 0.9, 0.2, 0.9, 0.3][state.round - 1],
            "val_balanced_accuracy": float(state.round == 3),
            "test_accuracy": float(state.round == 1),
        }

    monkeypatch.setattr(Federated, "scores", scores)
    rounds = Bench(tmp_path, *SMALL_NETWORK, "rounds=5", "clients_per_round=1", *overrides).states()
    assert [row["round"] for row in rounds[-1].history if "val_accuracy" in row] == scored
    assert rounds[-1].selected.snapshot is rounds[selected - 1].latest


@pytest.mark.parametrize(
    "spoil",
    [
        poisoned,
        lambda answer: poisoned(answer, -np.inf),
        lambda answer: answer._replace(header=b'{"loss": NaN}'),
        lambda _: DIVERGED,
    ],
)
def test_an_update_that_is_not_finite_is_left_out_and_reported(tmp_path, spoil):
    bench, sound, images = Bench(tmp_path, *SMALL_NETWORK, "rounds=1"), [], []

    def meddle(task, answer):
        if isinstance(task, Train) and task.site == 1:
            return spoil(answer)
        if isinstance(task, Train):
            sound.append(vector(answer))
            images.append(bench.roster.clients[task.site].train)
        return answer

    (state,) = bench.states(meddle)
    expected = state.latest.shared.with_values(torch.tensor(np.average(sound, 0, images)))
    np.testing.assert_allclose(state.latest.shared.flat, expected.flat, rtol=1e-6)
    assert (state.history[0]["left_out"], state.diverged) == (["1"], False)


@pytest.mark.parametrize(
    ("sampled", "bad_rounds", "last", "diverged"),
    [(3, {2}, 2, True), (1, {1, 2, 4, 5}, 5, False), (1, {2, 3, 4}, 4, True)],
)
def test_a_run_gives_up_when_all_fail_or_three_samples_in_a_row(
    tmp_path, sampled, bad_rounds, last, diverged
):
    def meddle(task, answer):
        return DIVERGED if isinstance(task, Train) and task.round in bad_rounds else answer

    overrides = "rounds=5", f"clients_per_round={sampled}", "eval_every=9"
    *_, before, state = Bench(tmp_path, *SMALL_NETWORK, *overrides).states(meddle)
    assert (state.round, state.diverged) == (last, diverged)
    assert state.latest.shared.sha256() == before.latest.shared.sha256()
