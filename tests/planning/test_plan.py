"""What a user writes for a model or a learner is honoured."""

import pytest
import torch
from torch import nn

import fednas
from fednas.cli import main
from fednas.config import composed
from fednas.errors import FedNASError
from fednas.learners.search import SearchLearner
from fednas.models.architecture import SearchNetwork
from fednas.options import Count
from fednas.store.stored import StoredRun
from tests import support
from tests.runs import FEDAVG, SMALL_SEARCH

HERE = "tests.planning.test_plan"


def perceptron(spec, width: Count = 3, frozen: bool = False):
    first = nn.Linear(64, width).requires_grad_(not frozen)
    return nn.Sequential(nn.Flatten(), first, nn.Linear(width, spec.classes))


class FrozenStem(SearchNetwork):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.supernet.stem.requires_grad_(False)
        self.supernet.cells[0].older.requires_grad_(False)


class Doubled(SearchLearner):
    def loss(self, output, labels):
        return 2 * super().loss(output, labels)


class WantsAlpha(SearchLearner):
    def objective(self, batch):
        return super().objective(batch) + 0 * self.network.architecture.entropy()


def weights_of(run):
    return fednas.load_model(run, trust=True).network.state_dict()


def test_a_model_takes_its_own_arguments_and_keeps_them_in_its_card(run):
    own = *FEDAVG, f"model._target_={HERE}.perceptron"
    assert weights_of(run(*own, "+model.width=7"))["1.weight"].shape == (7, 64)
    for wrong, message in [("width=0", "model.width=0: should be"), ("widht=7", "not a setting")]:
        with pytest.raises(FedNASError, match=message):
            support.settings(*own, f"+model.{wrong}")


def test_frozen_parameters_get_neither_noise_nor_momentum(run):
    own = *FEDAVG, f"model._target_={HERE}.perceptron", "+model.frozen=true", "server=fedadam"
    one, two = (
        weights_of(run(*own, "privacy=dp", "privacy.noise=1", f"rounds={n}", out=n)) for n in "12"
    )
    assert {name for name in one if torch.equal(one[name], two[name])} == {"1.weight", "1.bias"}


def test_a_supernet_of_the_users_own_is_searched(run):
    own = *SMALL_SEARCH, f"model._target_={HERE}.FrozenStem", "mode=personalized", "select=last"
    one, two = (weights_of(run(*own, f"rounds={n}", out=n)) for n in "12")
    same = {name for name in one if torch.equal(one[name], two[name])}
    stem = {f"supernet.stem.older.{name}" for name in ("0.weight", "1.weight", "1.bias")}
    assert same == {*stem, "supernet.cells.0.older.conv.weight"}
    with pytest.raises(FedNASError, match="builds no supernet"):
        run(*own, "mode=retrain", "genotype=DARTS_V2")


@pytest.mark.parametrize(
    "mode", [["mode=retrain"], ["mode=transfer", "retrain.share_weights=false"]]
)
def test_a_searchs_own_loss_also_serves_retraining(run, warnings, mode):
    common = *mode, "genotype=DARTS_V2", "retrain.rounds=1", "batch_size=99"

    def loss(learner):
        done = run(*common, f"baseline._target_={learner}", out=learner)
        return done.metrics[0]["train_loss"], done.results["bytes_up"]

    plain, sent = loss("fednas.learners.search.SearchLearner")
    assert loss(f"{HERE}.Doubled") == (pytest.approx(2 * plain), sent)
    assert not [each for each in warnings if "commonest class" not in each]
    assert loss(f"{HERE}.WantsAlpha") == (plain, sent)
    assert "WantsAlpha cannot train a derived network" in " ".join(warnings)


@pytest.mark.parametrize(
    ("overrides", "model"),
    [
        ("baseline=fednas", "supernet"),
        ("baseline=random", "derived"),
        ("baseline=ditto", "resnet8"),
        ("baseline=ditto model=resnet18", "resnet18"),
    ],
)
def test_a_preset_chooses_the_baselines_network_alone(overrides, model):
    chosen = composed(["experiment=cifar10_fair", *overrides.split()])["model"]
    assert (chosen["name"], chosen["channels"]) == (model, 8)


def test_a_folder_of_the_users_own_adds_choices(tmp_path):
    (path := tmp_path / "my conf/baseline/mine.yaml").parent.mkdir(parents=True)
    path.write_text("name: mine\n_target_: fednas.learners.supervised.Learner\n")
    chosen = support.tiny("baseline=mine", "rounds=1")
    by_api = fednas.run(*chosen, config_dir=path.parents[1], out=tmp_path / "api")
    assert main(["--config-dir", str(path.parents[1]), *chosen, f"out={tmp_path / 'cli'}"]) == 0
    for run in (by_api, StoredRun(tmp_path / "cli")):
        assert run.config["baseline"]["name"] == "mine"
