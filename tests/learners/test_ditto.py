import numpy as np
import pytest

from fednas.learners.ditto import Ditto
from tests.federation.bench import SMALL_NETWORK, Bench, vector
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

INITIAL, GLOBAL, OWN = np.random.default_rng(1).normal(size=(3, FEATURES))
PERSONAL = *SMALL_NETWORK, "mode=personalized", "rounds=3", "clients_per_round=2", "eval_every=3"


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


def test_without_a_pull_it_is_training_alone_beside_fedavg(tmp_path):
    methods = "ditto baseline.pull=0", "local", "fedavg", "ditto"
    benches = [Bench(tmp_path, *PERSONAL, *f"baseline={each}".split()) for each in methods]
    ends = [each.states()[-1].selected for each in benches]
    ditto, local, fedavg, pulled = (each.snapshot for each in ends)
    assert ditto.personal == local.personal != pulled.personal  # which hold their checksums
    assert ditto.shared.sha256() == fedavg.shared.sha256() == pulled.shared.sha256()
    assert ends[0].scores["test_accuracy"] == ends[1].scores["test_accuracy"]
    sent = [len(vector(each.crossed[0].up)) for each in benches]
    assert sent == [len(fedavg.shared.flat), 0, *[len(fedavg.shared.flat)] * 2]
