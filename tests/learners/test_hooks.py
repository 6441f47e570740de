"""A hook may give plain dicts, and its mistakes are explained."""

import numpy as np
import pytest
import torch

from fednas.errors import FedNASError
from fednas.federation.server_rules import FedAvgM
from fednas.learners.ditto import Ditto
from fednas.learners.supervised import Learner, Outcome
from fednas.tensors import Tensors
from tests.federation.bench import SMALL_NETWORK, Bench

PERSONAL = *SMALL_NETWORK, "mode=personalized"


class WithDicts(Ditto):
    def initial_shared(self):
        return dict(super().initial_shared())

    def initial_personal(self):
        return dict(super().initial_personal())

    def receive(self, visit):
        self.load(dict(visit.shared))

    def train_round(self, visit):
        shared, personal, loss = super().train_round(visit)
        wide = {name: each.double() for name, each in shared.items()}
        return Outcome(wide, dict(personal), torch.tensor(loss, dtype=torch.float64))

    def server_step(self, previous, average):
        return dict(average)

    def describe_shared(self, shared):
        return {"size": torch.tensor(2.0)}

    def describe_client(self):
        return {"train_accuracy": np.float64(0.5)}


@pytest.mark.parametrize("local", ["[]", "[head]"])
def test_dicts_do_for_tensors(tmp_path, local):
    usual, own = (
        Bench(tmp_path, *PERSONAL, f"keep_local={local}", f"baseline._target_={name}").states()[-1]
        for name in ("fednas.learners.ditto.Ditto", f"{__name__}.WithDicts")
    )
    assert own.latest.sha256() == usual.latest.sha256()
    assert own.history[-1]["train_loss"] == usual.history[-1]["train_loss"]
    assert (type(own.history[-1]["size"]), own.history[-1]["size"]) == (float, 2)
    assert own.selected.scores["clients"][0]["train_accuracy"] == 0.5


def test_a_learner_may_send_only_some_tensors(tmp_path, monkeypatch):
    train_round = Learner.train_round

    def only_a_bias(self, visit):
        shared, _, loss = train_round(self, visit)
        return {"head.bias": shared["head.bias"]}, None, loss

    monkeypatch.setattr(Learner, "train_round", only_a_bias)
    bench = Bench(tmp_path, *SMALL_NETWORK, "rounds=1")
    start, (state,) = bench.stage.initial_state().latest.shared, bench.states()
    assert [x for x in start if not start[x].equal(state.latest.shared[x])] == ["head.bias"]
    assert state.history[0]["bytes_up"] < 1000


def test_half_precision_needs_no_decompress_and_halves_the_traffic(tmp_path, monkeypatch):
    (whole,) = Bench(tmp_path, "baseline=fedavg", "rounds=1").states()
    monkeypatch.setattr(Learner, "compress", lambda _, sent, __: {x: sent[x].half() for x in sent})
    (half,) = Bench(tmp_path, "baseline=fedavg", "rounds=1").states()
    assert half.history[0]["bytes_up"] / whole.history[0]["bytes_up"] == pytest.approx(
        0.5, abs=0.01
    )
    torch.testing.assert_close(half.latest.shared.flat, whole.latest.shared.flat, atol=1e-3, rtol=0)


ONE = {"extra": torch.ones(1)}


@pytest.mark.parametrize(
    ("hook", "gives", "says"),
    [
        ("train_round", None, r"must give Outcome\(shared, personal, loss\).*gave None"),
        ("train_round", ({}, None, None), "with a number as loss"),
        ("train_round", ([1], None, 0), r"must give tensors by name.*gave \[1\]"),
        ("train_round", ({}, {"steps": 3}, 0), "must give tensors by name.*'steps': 3"),
        ("train_round", (ONE, None, 0), "'extra', which the server lacks.*initial_shared"),
        ("train_round", ({"head.bias": torch.ones(3)}, None, 0), "lacks in that shape"),
        ("objective", None, "must give one number, as a tensor"),
        ("objective", torch.ones(2, requires_grad=True), "must give one number"),
        ("initial_shared", None, "must give tensors by name"),
        ("server_step", None, "must give tensors by name"),
        ("server_step", Tensors.of(ONE), "'extra', which the server lacks"),
        ("compress", np.ones(2), "must give tensors by name"),
        ("compress", {"head.bias": torch.ones(10).bfloat16()}, "such as float16"),
        ("describe_shared", {"name": "a word"}, "must give numbers by name"),
        ("describe_client", None, "must give a dict"),
        ("describe_client", ONE, "Tensor is not JSON"),
        ("describe_client", {"test": 1}, "a field 'test' already"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_mistake_names_the_hook_and_what_is_wanted(tmp_path, monkeypatch, hook, gives, says):
    def mistaken(*_):
        return gives

    mistaken.__qualname__ = f"Mine.{hook}"
    monkeypatch.setattr(Learner, hook, mistaken)
    with pytest.raises(FedNASError, match=rf"^Mine\.{hook} .*{says}"):
        Bench(tmp_path, *PERSONAL, "rounds=1", "clients_per_round=1").states()


def test_a_form_that_nothing_decompresses_is_explained_and_not_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "compress", lambda *_: ONE)
    with pytest.raises(FedNASError, match=r"decompress gives 'extra'.*compress and decompress"):
        Bench(tmp_path, *PERSONAL).states()


def test_a_server_rule_that_gives_no_weights_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(FedAvgM, "step", lambda *_: None)
    with pytest.raises(FedNASError, match="must give the next weights"):
        Bench(tmp_path, *PERSONAL, "server=fedavgm").states()


def misspelt(network):
    return ["head.bias", "head.weights"]


def test_a_sharing_rule_that_names_no_tensor_is_refused_and_so_sends_none_by_mistake(tmp_path):
    with pytest.raises(FedNASError, match=r"misspelt must give names.*'head\.weights'"):
        Bench(tmp_path, *PERSONAL, f"keep_local=['{__name__}:misspelt']").states()
