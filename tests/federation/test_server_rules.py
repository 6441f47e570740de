import numpy as np
import pytest
import torch

from fednas.federation.aggregation import Aggregation
from fednas.federation.server_rules import FedAdam, FedAvgM, FedYogi
from fednas.federation.state import Snapshot
from tests.federation.bench import SMALL_NETWORK, Bench, crossings, total_of
from tests.runs import SMALL_SEARCH


@pytest.fixture
def stage_of(tmp_path):
    return lambda *overrides: Bench(tmp_path, *SMALL_SEARCH, *overrides).stage


def adam(second):
    """Two steps, of +2 and then −0.1, with β₁ = 0.5, β₂ = 0.75, τ = 1 and η = 0.1."""
    return 0.1 * 1 / (second[0] ** 0.5 + 1) + 0.1 * 0.45 / (second[1] ** 0.5 + 1)


CONSTANTS = {"lr": 0.1, "momentum": 0.5, "beta2": 0.75, "tau": 1}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (FedAvgM(lr=0.5, momentum=0.9), 0.5 * (2 + 1.7)),
        (FedAdam(**CONSTANTS), adam([0.75 + 1, 1.75 * 0.75 + 0.0025])),
        (FedYogi(**CONSTANTS), adam([1 + 1, 2 - 0.0025])),
    ],
    ids=["fedavgm", "fedadam", "fedyogi"],
)
def test_two_steps_worked_out_by_hand(rule, expected):
    w = torch.zeros(1, dtype=torch.float64)
    state = {kind: w + start for kind, start in rule.initial_state().items()}
    for change in (2, -0.1):
        w = rule.step(w, torch.full_like(w, change), state)
    assert w.item() == pytest.approx(expected, rel=1e-12)


def after_rounds(stage, count, senders=lambda round: [None]):
    """Each sender adds 1 to the tensors that it names, or to all. Gives how far each has come."""
    start = snapshot = stage.initial_state().latest
    aggregation = Aggregation(stage.server, stage.rule, stage.learner, [stage.part(0)], 3)
    for round in range(1, count + 1):
        raised = snapshot.shared.with_values(snapshot.shared.flat + 1)
        parts = (raised.layout.part(names or raised) for names in senders(round))
        total = total_of(raised.layout, [(1, raised.select(part)) for part in parts])
        shared, state = aggregation.apply(snapshot, total, of_changes=False)
        snapshot = Snapshot(round, shared, server=state)
    return {n: (snapshot.shared[n] - start.shared[n]).double().mean().item() for n in start.shared}


def test_a_rule_moves_w_while_alpha_and_statistics_are_averaged(stage_of):
    moved = after_rounds(stage_of("server=fedavgm"), 2)
    for name, distance in moved.items():
        is_weight = name.endswith((".weight", ".bias"))
        assert distance == pytest.approx(1 + 1.9 if is_weight else 2, rel=1e-5), name


def test_a_tensor_that_nobody_sent_keeps_its_value_and_its_momentum(stage_of):
    senders = {1: [None], 2: [["supernet.head.bias"]], 3: [], 4: [None]}
    moved = after_rounds(stage_of("server=fedavgm"), 4, senders.get)
    assert moved["supernet.head.weight"] == pytest.approx(1 + 1.9, rel=1e-5)
    assert moved["supernet.head.bias"] == pytest.approx(1 + 1.9 + 2.71, rel=1e-5)


def test_under_privacy_a_rule_steps_on_the_noisy_average_even_if_nobody_came(stage_of, monkeypatch):
    monkeypatch.setattr("os.urandom", lambda count: np.random.default_rng(0).bytes(count))
    private = "privacy=dp", "privacy.noise=1"
    noise = after_rounds(stage_of(*private), 1, lambda _: [])
    halved = after_rounds(stage_of(*private, "server=fedavgm", "server.lr=0.5"), 1, lambda _: [])
    shares = {name: halved[name] / noise[name] for name in noise}
    assert shares.pop("architecture.alpha") == 1
    np.testing.assert_allclose(list(shares.values()), 0.5, rtol=0.01)


def test_the_state_is_in_the_checkpoint_and_not_on_the_wire(run):
    with crossings() as crossed:
        plain, adaptive = run(*SMALL_NETWORK, out="plain"), run(*SMALL_NETWORK, "server=fedadam")
    sizes = [len(each.down.payload) for each in crossed]
    assert sizes == sizes[:1] * len(sizes)
    assert adaptive.results["bytes_down"] == plain.results["bytes_down"]
    assert adaptive.results["state_sha256"] != plain.results["state_sha256"]
    assert len(list(adaptive.folder.glob("checkpoint/train/server-*"))) == 2  # the kept rounds'
    assert not list(plain.folder.glob("checkpoint/train/server-*"))
