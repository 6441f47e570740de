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


def test_the_pages_learner_is_fedprox(folder):
    fedprox = runpy.run_path(folder / "fedprox.py")["FedProx"]
    problem, start = Problem(0), np.linspace(-1, 1, FEATURES)
    learner = on_a_line(fedprox, start * 0, plain_sgd(local_epochs=3, lr=0.05), mu=0.7)
    w = start
    for _ in range(3):
        w = w - 0.05 * (problem.slope(w) + 0.7 * (w - start))
    np.testing.assert_allclose(learner.train_round(problem.visit(start)).shared["w"], w, rtol=1e-12)
