from dataclasses import replace

import pytest
import torch

from fednas.data.resident import Residents
from fednas.learners.supervised import Learner
from fednas.seeding import CPU
from tests.federation.bench import Bench


def test_images_stay_while_they_fit_and_give_the_same_batches(tmp_path):
    bench = Bench(tmp_path, "baseline=fedavg", "partition=iid")
    feed = bench.worker.prepare_job(bench.trainings()[0].task, {}).visit.feed
    clients, pixels = bench.sites.federation.clients, feed.pixels
    residents = Residents(pixels, CPU, room=int(2.5 * len(feed.shard) * pixels[0].nbytes))
    first, second, third = map(residents.of, clients)
    assert (residents.of(clients[0]), second is None, third) == (first, False, None)

    without_file = replace(feed, resident=first, pixels=None)
    for ours, theirs in zip(without_file.shuffled(), feed.shuffled(), strict=True):
        assert all(map(torch.equal, ours, theirs))
    others = replace(feed, shard=clients[0].val)
    assert torch.equal(
        next(replace(others, resident=first).in_order())[0], next(others.in_order())[0]
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_tunes_itself_for_full_batches_only(monkeypatch, tmp_path, deterministic):
    tuned, loss = {}, Learner.loss

    def watched(learner, output, labels):
        tuned[len(labels)] = torch.backends.cudnn.benchmark
        return loss(learner, output, labels)

    monkeypatch.setattr(Learner, "loss", watched)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    bench = Bench(tmp_path, "baseline=fedavg", "partition=iid")
    bench.worker.perform(bench.trainings()[0].message)
    assert tuned == {16: not deterministic, bench.roster.clients[0].train % 16: False}
    assert not torch.backends.cudnn.benchmark
