"""The examples, exactly as docs/extending.md gives them."""

import re
import runpy
import shlex

import numpy as np
import pytest

from fednas import FedNASError, load_model
from fednas.cli import main
from fednas.config.settings import Settings
from fednas.planning.clients import load_federation
from fednas.planning.plan import Plan
from fednas.spaces import genotype_text
from fednas.store.checkpoint import Checkpoints
from fednas.store.stored import StoredRun
from tests import support
from tests.data.samples import encoded
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

PAGE = (support.REPOSITORY / "docs/extending.md").read_text(encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    for name, content in re.findall(r"this as `(.+?)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    return tmp_path


def test_the_pages_command_runs(folder):
    _, *arguments = shlex.split(re.search(r"```sh\n(.*?)\n```", PAGE)[1])
    ended = support.fednas(*arguments, *support.TINY, cwd=folder)
    assert ended.returncode == 0, ended.stderr
    stored = StoredRun(folder / "runs/fedprox")
    assert stored.results["status"] == "finished"
    assert stored.config["baseline"] == {
        "name": "fedprox",
        "_target_": "fedprox.FedProx",
        "mu": 0.1,
    }
    image = folder / "digit.png"
    image.write_bytes(encoded("digit"))
    ended = support.fednas("predict", "runs/fedprox", image, "--client=0", "--trust", cwd=folder)
    assert ended.returncode == 0, ended.stderr


def test_the_pages_three_additions_combine(folder, monkeypatch):
    _, *arguments = shlex.split(re.findall(r"```sh\n(.*?)\n```", PAGE)[1])
    monkeypatch.chdir(folder)
    assert main([*arguments, *support.tiny("rounds=1")]) == 0
    stored = StoredRun(folder / "runs/all")
    state = Checkpoints(stored.folder / "checkpoint/train").load()
    assert list(state.latest.shared) == ["0.weight", "10.weight", "3.weight", "8.weight"]
    monkeypatch.syspath_prepend(folder)
    settings = Settings.checked(stored.config)
    start = Plan(settings, load_federation(settings))
    moves = state.latest.shared.flat - start.first_stage().phase.initial_state().latest.shared.flat
    assert moves.abs().median().item() == pytest.approx(0.001, rel=1e-3)
    with pytest.raises(FedNASError, match="add --trust"):
        load_model(stored, "0")


def command(number):
    return shlex.split(re.findall(r"```sh\n(.*?)\n```", PAGE)[number])[1:]


def test_the_pages_operation_is_searched_priced_trained_and_drawn(folder, monkeypatch):
    monkeypatch.chdir(folder)
    # Without identities, every edge of the genotype is the new operation.
    limits = "search.max_identities=0", "search.max_macs=1000000"
    tiny = support.tiny(*limits, "rounds=1", "retrain.rounds=1", "dataset.limit=60", "report=true")
    assert main([*command(2), *tiny]) == 0
    stored = StoredRun(folder / "runs/wide")
    assert {name for name, _ in stored.results["genotype"]["reduce"]} == {"wide:sep_conv_7x7"}
    assert stored.metrics[0]["reduce/wide:sep_conv_7x7"] != pytest.approx(1 / 3, abs=1e-4)
    assert (stored.folder / "figures/cells.png").exists()
    monkeypatch.syspath_prepend(folder)
    settings = Settings.checked(stored.config)
    cost = Plan(settings, load_federation(settings)).limits.budget.cost
    assert cost(genotype_text.from_json(stored.results)) == stored.results["macs"]
    assert len(load_model(stored, trust=True).predict(np.zeros((2, 8, 8)))) == 2
    with pytest.raises(FedNASError, match="add --trust"):
        load_model(stored)
    with pytest.raises(FedNASError, match=r"add it to search\.candidates"):
        support.run(folder / "b", "dataset.limit=60", "mode=retrain", f"genotype={stored.folder}")


def test_the_pages_space_is_searched_and_exported(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert main([*command(3), *support.tiny("search.shared_rounds=1", "search.generations=1")]) == 0
    client = StoredRun(folder / "runs/widths").results["clients"][1]
    first, second = client["genotype"]["choices"].values()
    assert client["macs"] == 64 * 9 * first + 9 * 9 * first * second + 10 * second
    assert client["macs"] <= client["budget_macs"] == int(0.3 * (18432 + 165888 + 640))
    assert main(["export", "runs/widths", "--client", "1", "--trust"]) == 0


def test_the_pages_learner_is_fedprox(folder):
    fedprox = runpy.run_path(folder / "fedprox.py")["FedProx"]
    problem, start = Problem(0), np.linspace(-1, 1, FEATURES)
    learner = on_a_line(fedprox, start * 0, plain_sgd(local_epochs=3, lr=0.05), mu=0.7)
    w = start
    for _ in range(3):
        w = w - 0.05 * (problem.slope(w) + 0.7 * (w - start))
    np.testing.assert_allclose(learner.train_round(problem.visit(start)).shared["w"], w, rtol=1e-12)
