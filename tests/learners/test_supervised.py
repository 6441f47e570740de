from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fednas.learners.supervised import Learner
from tests.learners import plain


def by_hand(feed, rates, clip):
    network = plain.network()
    sgd, losses = plain.Sgd(network.parameters(), clip), []
    for epoch, rate in enumerate(rates):
        for images, labels in feed.keyed(epoch).shuffled():
            loss = F.cross_entropy(network(images), labels)
            sgd.step(loss, rate)
            losses.append(loss.item())
    return network, np.mean(losses), sgd.clipped


def test_a_round_is_plain_sgd_with_a_cosine_over_its_epochs():
    learner = Learner(plain.network(), plain.training(schedule="cosine", clip=2.0))
    outcome = learner.train_round(plain.visit(learner, plain.feed(), round=3))
    network, loss, clipped = by_hand(plain.feed().keyed("train", 3), [0.1, 0.0505], clip=2.0)
    assert set(clipped) == {True, False}
    plain.assert_close(outcome.shared, network)
    assert outcome.loss == pytest.approx(loss)


def test_adaptation_is_one_epoch_at_the_full_rate_on_a_copy():
    learner = Learner(plain.network(), plain.training(schedule="cosine_rounds"))
    visit = plain.visit(learner, plain.feed(), round=4)
    learner.personalize(visit)
    plain.assert_close(learner.dump(), by_hand(plain.feed().keyed("adapt", 4), [0.1], 5.0)[0])
    plain.assert_close(visit.shared, plain.network())


def test_no_adaptation_leaves_the_global_model():
    learner = Learner(plain.network(), plain.training(adapt_epochs=0))
    learner.personalize(plain.visit(learner, plain.feed()))
    plain.assert_close(learner.dump(), plain.network())


@pytest.mark.parametrize(("images", "steps"), [(1, 1), (3, 1), (5, 2), (9, 3)])
def test_a_small_client_and_a_last_batch_of_one_both_train(images, steps):
    learner = Learner(plain.network(), plain.training(local_epochs=1))
    shared = learner.train_round(plain.visit(learner, plain.feed(images))).shared
    assert shared["2.num_batches_tracked"] == steps
    assert shared.is_finite()


def test_a_round_depends_on_nothing_that_came_before():
    learner = Learner(plain.network(dropout=0.5), plain.training())
    visit = plain.visit(learner, plain.feed())
    first = learner.train_round(visit).shared
    checksum = first.sha256()
    other = learner.train_round(replace(visit, feed=plain.feed(7, client=1))).shared
    learner.personalize(visit)
    learner.logits(visit.feed)  # leaves the network in eval mode
    state = torch.manual_seed(1).get_state()
    assert learner.train_round(visit).shared.sha256() == first.sha256() == checksum
    assert other.sha256() != checksum
    assert learner.train_round(replace(visit, round=2)).shared.sha256() != checksum
    assert torch.equal(torch.get_rng_state(), state)


def test_scoring_takes_every_image_by_running_statistics_and_changes_nothing():
    learner, feed = Learner(plain.network(dropout=0.5), plain.training()), plain.feed(9)
    expected = plain.network().eval()(feed.augmentation.normalise(torch.tensor(feed.pixels)))
    torch.testing.assert_close(learner.logits(feed), expected)
    plain.assert_close(learner.dump(), plain.network())


def test_an_auxiliary_head_counts_four_tenths():
    main, auxiliary, labels = torch.eye(3), -torch.eye(3), torch.arange(3)
    expected = F.cross_entropy(main, labels) + 0.4 * F.cross_entropy(auxiliary, labels)
    assert Learner(plain.network(), plain.training()).loss((main, auxiliary), labels) == expected


def test_class_weights_make_the_loss_a_mean_over_the_clients_classes():
    feed = plain.feed(11, batch_size=11)
    learner = Learner(plain.network(), plain.training(local_epochs=1, class_weights=True))
    images, labels = next(feed.in_order())
    losses = F.cross_entropy(plain.network()(images), labels, reduction="none")
    expected = np.mean([losses[labels == label].mean().item() for label in labels.unique()])
    assert learner.train_round(plain.visit(learner, feed)).loss == pytest.approx(expected)
    assert losses.mean().item() != pytest.approx(expected)
