from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fednas.federation.server import Server
from fednas.tensors import Tensors
from tests.federation.bench import total_of

SHAPES = {"alpha": (2, 3), "mean": (4,), "scale": (), "weight": (2, 1, 2)}


def tensors(**values):
    return Tensors.of({name: torch.tensor(value) for name, value in values.items()})


def average(previous, *sent):
    server = Server(seed=0, clients_per_round=len(sent))
    values = server.average(previous.flat, total_of(previous.layout, sent), False, round=1)
    return previous.with_values(values)


def test_weights_alpha_statistics_and_counters_are_all_averaged_by_images():
    result = average(
        tensors(weight=[9.0, 9.0], alpha=[[9.0]], running_var=[9.0], batches=0),
        (1, tensors(weight=[4.0, -8.0], alpha=[[1.0]], running_var=[2.0], batches=2)),
        (3, tensors(weight=[0.0, 4.0], alpha=[[-1.0]], running_var=[6.0], batches=7)),
    )
    values = {name: tensor.tolist() for name, tensor in result.items()}
    assert values == {"weight": [1, 1], "alpha": [[-0.5]], "running_var": [5], "batches": 6}
    assert result["batches"].dtype == torch.int64


def test_the_sum_loses_nothing_to_float32():
    sent = [(1, tensors(w=[value])) for value in (3e38, 3e38, -3e38, -3e38, 5.0)]
    assert average(tensors(w=[0.0]), *sent)["w"].item() == 1


@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.sets(st.sampled_from(list(SHAPES)))), max_size=5),
    st.integers(0, 10**6),
)
def test_each_tensor_is_the_weighted_mean_of_those_who_sent_it(clients, seed):
    rng = np.random.default_rng(seed)

    def drawn(names):
        return tensors(**{name: rng.normal(size=SHAPES[name]).tolist() for name in sorted(names)})

    previous, sent = drawn(SHAPES), [(images, drawn(names)) for images, names in clients]
    checksums = [each.sha256() for each in (previous, *(shared for _, shared in sent))]
    result = average(previous, *sent)
    for name in SHAPES:
        held = [(n, shared[name].double().numpy()) for n, shared in sent if name in shared]
        weights, values = zip(*held or [(1, previous[name].numpy())], strict=True)
        np.testing.assert_allclose(result[name], np.average(values, 0, weights), rtol=1e-6)
    assert checksums == [each.sha256() for each in (previous, *(shared for _, shared in sent))]


def test_sampling_is_even_without_repeats_and_keyed_by_seed_and_round():
    server, clients = Server(seed=0, clients_per_round=3), range(10)
    rounds = [server.sample(clients, round) for round in range(1, 501)]
    assert all(len(set(sampled)) == 3 for sampled in rounds)
    turns = Counter(client for sampled in rounds for client in sampled)
    assert all(110 < turns[client] < 190 for client in clients)  # 150 ± 4 deviations
    assert Server(0, 3).sample(clients, 77) == rounds[76] != Server(1, 3).sample(clients, 77)
