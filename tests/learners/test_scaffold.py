import numpy as np
import torch

from fednas.federation.stage import run_rounds
from fednas.learners.scaffold import CONTROL, Scaffold
from fednas.learners.supervised import Visit
from fednas.learners.trainer import ClientTrainer
from fednas.seeding import CPU
from fednas.tensors import Tensors
from tests.federation.bench import Bench, vector
from tests.learners.least_squares import FEATURES, Problem, as_tensors, on_a_line, plain_sgd

START, C, OWN = np.random.default_rng(2).normal(size=(3, FEATURES))


def test_steps_are_corrected_and_the_control_becomes_the_mean_gradient():
    problem, settings = Problem(0), plain_sgd(local_epochs=3, schedule="cosine", min_lr=0, clip=1)
    shared = Tensors.of({"w": torch.tensor(START), f"{CONTROL}w": torch.tensor(C)})
    visit = Visit(1, shared, as_tensors(OWN), problem.feed(), ClientTrainer(CPU))
    outcome = on_a_line(Scaffold, START * 0, settings).train_round(visit)

    w, slopes, rates = START, [], [0.05, 0.0375, 0.0125]
    for rate in rates:
        slope = problem.slope(w)
        assert np.linalg.norm(slope) > 1
        slopes.append(slope / (np.linalg.norm(slope) + 1e-6))
        w = w - rate * (slopes[-1] + C - OWN)
    np.testing.assert_allclose(outcome.shared["w"], w, rtol=1e-9)
    np.testing.assert_allclose(outcome.personal["w"], np.average(slopes, 0, rates), rtol=1e-9)
    np.testing.assert_allclose(outcome.shared[f"{CONTROL}w"], outcome.personal["w"].numpy() - OWN)


def test_the_servers_control_stays_the_mean_of_all_clients_controls(tmp_path):
    overrides = "baseline=scaffold", "clients_per_round=1", "rounds=4", "eval_every=4"
    bench = Bench(tmp_path, *overrides, "dataset.limit=60")
    folder = bench.worker.holdings.folder
    for state in run_rounds(bench.stage, bench.stage.initial_state(), bench.line):
        snapshot = state.latest
        controls = [folder(site).get("train", each) for site, each in snapshot.personal.items()]
        for name in controls[0]:
            mean = sum(each[name] for each in controls) / 3
            torch.testing.assert_close(snapshot.shared[CONTROL + name], mean, atol=1e-6, rtol=1e-4)
    assert len(controls) > 1
    _, down, up = bench.crossed[0]
    assert vector(up).nbytes == vector(down).nbytes == 2 * controls[0].layout.nbytes
