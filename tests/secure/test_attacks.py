"""What an honest coordinator can work out from all that it receives, and the public weights."""

import json
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fednas
from fednas.federation.masked_sum import MaskedSum
from fednas.heads import wire
from fednas.secure.keys import derive
from fednas.secure.rotation import Rotation
from fednas.seeding import stream
from fednas.site.messages import unpacked
from fednas.site.origin import Origin, _pair_checksums
from tests import support
from tests.backbones import ONE
from tests.federation.bench import crossings

# Each site trains on 28 images, so that all have fewer than there are features.
STUDY = *ONE[:2], "rounds=0", "dataset.limit=180", "partition=iid", "search.images=16"
STUDY += "val_share=0.2", "test_share=0.33"
SECURE = "secure_aggregation=true"


class View(NamedTuple):
    """What the coordinator has of a study, and what the truth is."""

    run: object
    federation: object
    answers: list
    sums: list  # by class, and the products, of each site or total that it can read
    features: np.ndarray  # of every image, under the winning network


@pytest.fixture(scope="module")
def view_of(tmp_path_factory, backbones):
    views = {}

    def view_of(*overrides):
        if overrides not in views:
            views[overrides] = watched(tmp_path_factory.mktemp("study"), backbones, *overrides)
        return views[overrides]

    return view_of


def watched(folder, backbones, *overrides):
    overrides = *backbones, *STUDY, *overrides
    totals, add_up = [], MaskedSum.add_up

    def noting(*arguments):
        totals.append(add_up(*arguments))
        return totals[-1]

    with pytest.MonkeyPatch.context() as patch, crossings() as crossed:
        patch.setattr(MaskedSum, "add_up", noting)
        run = support.run(folder, *overrides)
    sums = [
        (total.sum_of(wire.BY_CLASS), total.sum_of(wire.PRODUCTS))
        for total in totals
        if wire.PRODUCTS in total.layout.names
    ]
    for _, _, up in crossed:
        if "covariance" in (arrays := unpacked(up.payload)):
            sums.append((arrays[wire.BY_CLASS], arrays["covariance"] * arrays["scale"]))
    federation, model = support.federation(*overrides), fednas.load_model(run)
    with torch.no_grad():
        features = model.network.exits(model.preprocess(federation.images.pixels.open()[:]))[-1]
    width = features.shape[1]
    sums = [each for each in sums if each[0].shape[1] == width]
    return View(run, federation, [each.up for each in crossed], sums, features.double().numpy())


def membership_auc(view, rotation=None):
    """Training images lie in the span of the products. Gives the best AUC of any of the sums."""
    features = rotation.rotate(view.features) if rotation else view.features
    held_out = np.concatenate([client.test.rows for client in view.federation.clients])
    trained = [client.train.rows for client in view.federation.clients]
    best = 0
    for by_class, half in view.sums:
        variances, axes = np.linalg.eigh(wire.from_additive(None, by_class, half).products)
        mean = by_class.sum(0) / np.linalg.norm(by_class.sum(0))
        for members in (*trained, np.concatenate(trained)):
            span = np.linalg.qr(np.column_stack([axes[:, -len(members) :], mean]))[0]
            rows = features[np.concatenate([members, held_out])]
            distances = np.linalg.norm(rows - rows @ span @ span.T, axis=1)
            best = max(best, roc_auc_score(np.arange(len(rows)) < len(members), -distances))
    assert variances.max() > 0
    return best


def test_in_the_clear_a_sites_sums_tell_which_images_it_trained_on(view_of):
    assert membership_auc(view_of()) > 0.99


def test_masks_alone_would_not_stop_that(view_of):
    view = view_of(SECURE, "privacy.repeatable=true")
    name = next(x for x in (view.run.folder / "answerers/heads").iterdir() if "head" in x.name)
    label = f"heads/1/{name.stem.rpartition('-')[2]}".encode()
    seed = derive(stream(0, "rotation").bytes(32), b"rotation", label)
    assert membership_auc(view, Rotation(seed, view.features.shape[1])) > 0.9


def test_the_secret_rotation_does(view_of):
    view = view_of(SECURE)
    assert view.sums
    assert membership_auc(view) < 0.85  # the best of several guesses, each of them 0.5 ± 0.07


def images_read(view):
    """Count the class sums that point exactly along one image's features."""
    features = view.features / np.linalg.norm(view.features, axis=1, keepdims=True)
    rows = np.concatenate([by_class for by_class, _ in view.sums]).astype(float)
    rows = rows[rows.any(1)]
    cosines = features @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)).T
    return int(np.sum(cosines.max(0) > 1 - 1e-9))


def test_small_class_sums_are_single_images_features_only_in_the_clear(view_of):
    assert images_read(view_of()) > 5
    assert images_read(view_of(SECURE)) == 0


def test_no_class_of_fewer_images_than_the_minimum_is_in_a_total(view_of):
    view = view_of(SECURE, "dataset.limit=100")
    counts = np.bincount(
        np.concatenate([client.train.labels for client in view.federation.clients])
    )
    by_class, _ = view.sums[-1]
    assert counts.min() < 5 <= counts.max()
    np.testing.assert_array_equal(by_class.any(1), counts >= 5)
    assert any("has not learnt" in each for each in view.run.results["warnings"])


@pytest.mark.parametrize("overrides", [(), (SECURE,)])
def test_no_test_image_can_be_matched_by_its_score(view_of, overrides):
    view = view_of(*overrides)
    scores = [x for x in view.answers if "test" in json.loads(x.header)]
    figures = []
    for answer in scores:
        json.loads(answer.header, parse_float=lambda text: figures.append(float(text)))
        assert unpacked(answer.payload).keys() <= {
            "nonce",
            "weights",
            "images",
            "exponents",
            "named",
        }
    assert len(scores) == 3
    assert len(figures) <= 3 * 15  # however many images there are
    pixels = view.federation.images.pixels.open()
    for client in view.federation.clients:
        probabilities = fednas.load_model(view.run, client.id).probabilities(
            pixels[client.test.rows]
        )
        unsaturated = probabilities[(probabilities > 1e-3) & (probabilities < 1 - 1e-3)]
        assert np.abs(np.subtract.outer(unsaturated, figures)).min() > 1e-8


def test_an_export_confirms_no_pair_of_images(view_of, tmp_path):
    view = view_of(SECURE)
    fednas.load_model(view.run, "0").export(tmp_path)
    (origin,) = map(Origin.model_validate, fednas.load_model(tmp_path).card.origin)
    everything = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    pairs = set(_pair_checksums(view.federation, lambda ids: combinations(ids, 2)))
    assert len(origin.data.split()) > 60
    assert origin.data.encode() in everything
    assert not pairs & set(origin.data.split())
