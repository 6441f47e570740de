"""The examples, exactly as docs/extending.md gives them."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from fednas import FedNASError, load_model
from fednas.cli import main
from fednas.config import CONF, composed
from fednas.config.settings import Settings
from fednas.models.operations import Separable
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.site.messages import unpacked
from fednas.spaces import genotype_text
from fednas.store.checkpoint import Checkpoints
from fednas.store.stored import StoredRun
from tests import support
from tests.data.samples import encoded
from tests.federation.bench import Bench, crossings, vector
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

PAGE = (support.REPOSITORY / "docs/extending.md").read_text(encoding="utf-8")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, content in re.findall(r"this as `(.+?)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(out):
    (line,) = re.findall(rf"```sh\nfednas (.* out=runs/{out})\n```", PAGE)
    return shlex.split(line)


def plan_of(stored):
    return Plan(settings := Settings.checked(stored.config), Simulation(settings).roster)


def test_the_pages_command_runs(folder):
    assert main([*command("fedprox"), *support.tiny("rounds=1")]) == 0
    stored = StoredRun(folder / "runs/fedprox")
    assert stored.results["status"] == "finished"
    assert stored.config["baseline"] == {
        "name": "my_fedprox",
        "_target_": "my_fedprox.FedProx",
        "mu": 0.1,
    }
    image = folder / "digit.png"
    image.write_bytes(encoded("digit"))
    assert main(["predict", "runs/fedprox", str(image), "--client=0"]) == 0


@pytest.mark.parametrize(
    "choice", ["baseline=fedprox", "baseline=ditto,fedprox", "experiment=mine"]
)
def test_a_choice_of_the_users_with_a_built_in_name_is_not_passed_over(folder, capsys, choice):
    own = folder / "methods/baseline"
    (own / "my_fedprox.yaml").rename(own / "fedprox.yaml")
    assert composed(["baseline=topk"], own.parent)["baseline"]["name"] == "topk"
    if choice == "experiment=mine":
        (folder / "methods/experiment").mkdir()
        preset = "# @package _global_\ndefaults:\n  - override /baseline: fedprox\n"
        (folder / "methods/experiment/mine.yaml").write_text(preset)
    assert main(["--config-dir", "methods", "-m", choice]) == 1
    assert "baseline=my_fedprox" in capsys.readouterr().err


def test_a_copy_of_a_built_in_choice_may_have_other_comments(folder):
    built_in = (CONF / "baseline/ditto.yaml").read_text(encoding="utf-8")
    (folder / "methods/baseline/ditto.yaml").write_text(f"{built_in}# a note\n", encoding="utf-8")
    assert composed(["baseline=ditto"], folder / "methods")["baseline"]["pull"] == 1


def test_the_pages_class_means_travel_beside_the_weights(folder):
    assert main([*command("means"), *support.tiny("dataset.limit=60")]) == 0
    shared = Checkpoints(folder / "runs/means/checkpoint/train").load().latest.shared
    assert all(shared[f"mean/{label}"].any() for label in range(10))
    assert len(load_model(folder / "runs/means").predict(np.zeros((2, 8, 8)))) == 2


def test_the_pages_class_means_are_refused_under_privacy(folder, capsys):
    assert main([*command("means"), *support.tiny("privacy=dp", "privacy.noise=1")]) == 1
    assert "does not cover all that baseline=class_means sends" in capsys.readouterr().err


def test_the_pages_top_k_is_counted_at_its_size(folder):
    with crossings() as crossed:
        assert main([*command("topk"), *support.tiny("rounds=1", "dataset.limit=60")]) == 0
    stored, trainings = StoredRun(folder / "runs/topk"), crossed[:3]
    assert stored.results["bytes_up"] == sum(each.up.nbytes for each in trainings)
    assert stored.results["bytes_up"] / stored.results["bytes_down"] == pytest.approx(
        0.02, rel=0.02
    )
    expected = vector(trainings[0].down).astype(float)
    images = [client["train"] for client in stored.results["clients"]]
    for task, _, up in trainings:
        form = unpacked(up.payload)
        expected[form["places"]] += form["changes"] * images[task.site] / sum(images)
    state = Checkpoints(stored.folder / "checkpoint/train").load()
    np.testing.assert_allclose(state.latest.shared.flat, expected, atol=1e-7)


def test_the_pages_top_k_is_clipped_under_privacy(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    private = "privacy=dp", "privacy.noise=0.001", "privacy.clip=0.001", "privacy.repeatable=true"
    bench = Bench(folder, "baseline=fedavg", "baseline._target_=topk.TopK", "rounds=1", *private)
    start, (state,) = bench.stage.initial_state().latest.shared, bench.states()
    row, forms = state.history[0], [unpacked(each.up.payload) for each in bench.crossed[:3]]
    assert row["bytes_up"] / row["bytes_down"] == pytest.approx(0.02, rel=0.02)
    expected = start.flat.numpy().astype(float)
    for form in forms:
        norm = np.linalg.norm(form["changes"])
        assert norm > 0.01
        expected[form["places"]] += 0.001 * form["changes"] / norm / 3
    assert np.std(state.latest.shared.flat.numpy() - expected) == pytest.approx(1e-6 / 3, rel=0.02)


def test_the_pages_three_additions_combine(folder, monkeypatch):
    assert main([*command("all"), *support.tiny("rounds=1")]) == 0
    stored = StoredRun(folder / "runs/all")
    state = Checkpoints(stored.folder / "checkpoint/train").load()
    assert list(state.latest.shared) == ["0.weight", "10.weight", "3.weight", "8.weight"]
    monkeypatch.syspath_prepend(folder)
    moves = state.latest.shared.flat - plan_of(stored).stages[0].initial_state().latest.shared.flat
    assert moves.abs().median().item() == pytest.approx(0.001, rel=1e-3)
    shutil.rmtree(stored.folder / "sites")  # so that the model has to be made again
    with pytest.raises(FedNASError, match="add --trust"):
        load_model(stored, "0")


def test_the_pages_operation_is_searched_priced_trained_and_drawn(folder, monkeypatch):
    # Without identities, every edge of the genotype is the new operation.
    limits = "search.max_identities=0", "search.max_macs=1000000"
    tiny = support.tiny(*limits, "rounds=1", "retrain.rounds=1", "dataset.limit=60", "report=true")
    assert main([*command("wide"), *tiny]) == 0
    stored = StoredRun(folder / "runs/wide")
    assert {name for name, _ in stored.results["genotype"]["reduce"]} == {"wide:sep_conv_7x7"}
    assert stored.metrics[0]["reduce/wide:sep_conv_7x7"] != pytest.approx(1 / 3, abs=1e-4)
    assert (stored.folder / "figures/cells.png").exists()
    monkeypatch.syspath_prepend(folder)
    blueprints = plan_of(stored).blueprints
    cost = blueprints.searching.limits(blueprints.spec).prices
    assert cost(genotype_text.from_json(stored.results)) == stored.results["macs"]
    assert len(load_model(stored, trust=True).predict(np.zeros((2, 8, 8)))) == 2
    with pytest.raises(FedNASError, match="add --trust"):
        load_model(stored)
    with pytest.raises(FedNASError, match=r"add it to search\.candidates"):
        support.run(folder / "b", "dataset.limit=60", "mode=retrain", f"genotype={stored.folder}")


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
@pytest.mark.parametrize("side", [1, 3, 7])
def test_a_separable_of_any_window_has_the_right_gradient(side, stride, dilation):
    torch.manual_seed(0)
    layer = Separable(2, side, stride, dilation, nn.BatchNorm2d).depthwise
    images = torch.randn(2, 2, 8, 8)
    ours, stock = (
        torch.autograd.grad(output.square().sum(), layer.weight)
        for output in (layer(images), nn.Conv2d.forward(layer, images))
    )
    torch.testing.assert_close(ours, stock)


def test_the_pages_space_is_searched_and_exported(folder):
    assert (
        main([*command("widths"), *support.tiny("search.shared_rounds=1", "search.generations=1")])
        == 0
    )
    client = StoredRun(folder / "runs/widths").results["clients"][1]
    first, second = client["genotype"]["choices"].values()
    assert client["macs"] == 64 * 9 * first + 9 * 9 * first * second + 10 * second
    assert client["macs"] <= client["budget_macs"] == int(0.3 * (18432 + 165888 + 640))
    assert main(["export", "runs/widths", "--client", "1", "--trust"]) == 0


def test_the_pages_learner_is_fedprox(folder):
    fedprox = runpy.run_path(folder / "my_fedprox.py")["FedProx"]
    problem, start = Problem(0), np.linspace(-1, 1, FEATURES)
    learner = on_a_line(fedprox, start * 0, plain_sgd(local_epochs=3, lr=0.05), mu=0.7)
    w = start
    for _ in range(3):
        w = w - 0.05 * (problem.slope(w) + 0.7 * (w - start))
    np.testing.assert_allclose(learner.train_round(problem.visit(start)).shared["w"], w, rtol=1e-12)
