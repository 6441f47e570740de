"""Every search says how far α moved."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file

from fednas.cli.summary import conclude
from tests.runs import FEDAVG, SMALL_SEARCH

PERSONAL = *SMALL_SEARCH, "mode=personalized", "rounds=1", "alpha_lr=0.5"


def entropy(model_file):
    weights = np.exp(load_file(model_file)["architecture.alpha"].astype(float))
    weights /= weights.sum(-1, keepdims=True)
    return -(weights * np.log(weights)).sum(-1).mean()


def test_a_global_search_gives_its_last_rounds_entropy(finished, capsys):
    run = finished(*SMALL_SEARCH)
    last = [row for row in run.metrics if row["phase"] == "search"][-1]
    expected = {"entropy": last["alpha_entropy"], "spread": last["alpha_spread"]}
    assert run.results["alpha"] == pytest.approx({"uniform_entropy": math.log(3), **expected})
    conclude(run)
    assert f"from 1.099 (uniform) to {expected['entropy']:.3f} in the" in capsys.readouterr().out


@pytest.mark.parametrize("local", [False, True])
def test_a_personalized_search_gives_that_of_the_clients_stored_models(run, capsys, local):
    done = run(*PERSONAL, "keep_local=[alpha]" if local else "keep_local=[]")
    alpha, stored = done.results["alpha"], sorted(done.folder.glob("sites/*/model.safetensors"))
    assert alpha["client_entropy"] == pytest.approx(np.mean(list(map(entropy, stored))))
    assert alpha["client_entropy"] < math.log(3) - 0.05
    assert ("entropy" in alpha) != local
    conclude(done)
    assert f"{alpha['client_entropy']:.3f} in the clients' own" in capsys.readouterr().out


def test_a_run_without_a_search_says_nothing_of_it(finished):
    assert "alpha" not in finished(*FEDAVG).results
