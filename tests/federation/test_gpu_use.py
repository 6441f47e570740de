from dataclasses import replace

import pytest
import torch

from fednas.data.resident import Residents
from fednas.federation.worker import Worker
from fednas.learners.supervised import Learner
from tests.federation.executors.tasks import CPU, tasks_of


def test_images_stay_while_they_fit_and_give_the_same_batches():
    tasks = tasks_of("baseline=fedavg", "partition=iid")
    pixels, feed = tasks[0].pixels.open(), Worker(CPU).visit(tasks[0]).feed
    residents = Residents(pixels, CPU, room=int(2.5 * len(feed.shard) * pixels[0].nbytes))
    first, second, third = (residents.of(task.client) for task in tasks)
    assert (residents.of(tasks[0].client), second is None, third) == (first, False, None)

    without_file = replace(feed, resident=first, pixels=None)
    for ours, theirs in zip(without_file.shuffled(), feed.shuffled(), strict=True):
        assert all(map(torch.equal, ours, theirs))
    others = replace(feed, shard=tasks[0].client.val)
    assert torch.equal(
        next(replace(others, resident=first).in_order())[0], next(others.in_order())[0]
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_tunes_itself_for_full_batches_only(monkeypatch, deterministic):
    tuned, loss = {}, Learner.loss

    def watched(learner, output, labels):
        tuned[len(labels)] = torch.backends.cudnn.benchmark
        return loss(learner, output, labels)

    monkeypatch.setattr(Learner, "loss", watched)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    task, *_ = tasks_of("baseline=fedavg", "partition=iid")
    Worker(CPU).perform(task)
    assert tuned == {16: not deterministic, len(task.client.train) % 16: False}
    assert not torch.backends.cudnn.benchmark
