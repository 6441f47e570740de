import numpy as np
import pytest

from fednas.learners.ditto import Ditto
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

INITIAL, GLOBAL, OWN = np.random.default_rng(1).normal(size=(3, FEATURES))
PERSONAL = ("mode=personalized", "rounds=3", "clients_per_round=2")


@pytest.mark.parametrize("own", [OWN, None])
def test_v_is_pulled_to_the_model_that_began_the_round(own):
    problem, lr, pull = Problem(0), 0.05, 0.7
    ditto = on_a_line(Ditto, INITIAL, plain_sgd(local_epochs=3), pull=pull)
    ditto.train_round(Problem(5).visit(OWN, GLOBAL))  # another client must leave no trace
    outcome = ditto.train_round(problem.visit(GLOBAL, own))

    w, v = GLOBAL, INITIAL if own is None else own
    for _ in range(3):
        w = w - lr * problem.slope(w)
        v = v - lr * (problem.slope(v) + pull * (v - GLOBAL))
    np.testing.assert_allclose(outcome.shared["w"], w, rtol=1e-12)
    np.testing.assert_allclose(outcome.personal["w"], v, rtol=1e-12)


def test_v_settles_at_the_minimum_of_its_objective():
    problem, pull = Problem(0), 2.0
    ditto = on_a_line(Ditto, INITIAL, plain_sgd(local_epochs=80, lr=0.1), pull=pull)
    minimum = GLOBAL - np.linalg.solve(problem.hessian + pull * np.eye(4), problem.slope(GLOBAL))
    v = ditto.train_round(problem.visit(GLOBAL)).personal["w"]
    np.testing.assert_allclose(v, minimum, atol=1e-6)


def test_without_a_pull_it_is_training_alone_beside_fedavg(run):
    ditto = run(*PERSONAL, "baseline=ditto", "baseline.pull=0", "select=last", out="ditto")
    local = run(*PERSONAL, "baseline=local", "select=last", out="local")
    fedavg = run(*PERSONAL, "baseline=fedavg", "select=last", out="fedavg")
    pulled = run(*PERSONAL, "baseline=ditto", "select=last", out="pulled")

    def files(run, kind):  # their names hold their checksums
        return {path.name for path in run.folder.glob(f"checkpoint/*/{kind}-*")}

    assert files(ditto, "client") == files(local, "client") != files(pulled, "client")
    assert files(ditto, "shared") == files(fedavg, "shared") == files(pulled, "shared") != set()
    assert ditto.results["test_accuracy"] == local.results["test_accuracy"]
    assert local.results["bytes_up"] == local.results["bytes_down"] == 0
    assert ditto.results["bytes_up"] == fedavg.results["bytes_up"] > 0
