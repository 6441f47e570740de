import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from fednas.evaluation import unfamiliar
from fednas.evaluation.unfamiliar import Descriptors, Detector

WIDTH = 96
SPREADS = 1 / np.arange(1, WIDTH + 1) ** 0.6


def drawn(rng, patients, centre=1.0):
    """Features with a falling spectrum. One patient's images are nearly the same."""
    shared = rng.standard_normal((patients.max() + 1, WIDTH))[patients]
    features = centre + SPREADS * (shared + 0.1 * rng.standard_normal(shared.shape))
    features /= np.sqrt(np.square(features).mean(1, keepdims=True))
    return Descriptors(features.astype(np.float32), np.ones(len(patients), np.float32))


def scores(detector, described):
    return detector.unfamiliarity(*map(torch.tensor, described)).numpy()


def test_the_score_is_the_distance_from_scikit_learns_principal_directions():
    rng, patients = np.random.default_rng(0), np.arange(200)
    train, new = drawn(rng, patients), drawn(rng, patients)
    detector = Detector.fit(train, patients, drawn(rng, patients[:20]))
    pca = PCA(8, svd_solver="full").fit(train.features)
    distances = np.square(new.features - pca.inverse_transform(pca.transform(new.features))).sum(1)
    new = new._replace(layouts=100 * new.layouts)  # so that the distance decides
    assert scores(detector, new) * float(detector.max_distance) == pytest.approx(
        distances, rel=1e-3
    )
    assert scores(detector, drawn(rng, patients, centre=np.linspace(0, 2, WIDTH))).min() > 1


@pytest.mark.parametrize(
    "patients", [np.arange(100), np.arange(240) // 4], ids=["images", "patients"]
)
def test_few_new_images_are_flagged_and_training_images_do_not_stand_out(patients):
    rng, flagged, areas = np.random.default_rng(0), [], []
    for _ in range(20):
        train = drawn(rng, patients)
        detector = Detector.fit(train, patients, drawn(rng, np.arange(14)))
        own, new = scores(detector, train), scores(detector, drawn(rng, np.arange(500)))
        flagged.append(np.mean(new > 1))
        areas.append(roc_auc_score([0] * len(own) + [1] * len(new), np.r_[own, new]))
    assert 0 < np.mean(flagged) < 0.02
    assert np.mean(areas) < 0.65


@pytest.mark.parametrize("images", [1, 6])
def test_no_direction_shows_a_patient_who_is_unlike_the_others(images):
    rng, patients = np.random.default_rng(0), np.r_[np.zeros(images, int), np.arange(1, 150)]
    train = drawn(rng, patients)
    train.features[:images] = rng.choice([-1, 1], WIDTH)
    odd = train.features[0] - train.features.mean(0)
    odd /= np.linalg.norm(odd)
    assert np.linalg.norm(PCA(6).fit(train.features).components_ @ odd) > 0.95
    detector = Detector.fit(train, patients, drawn(rng, np.arange(20)))
    assert np.linalg.norm(odd @ detector.directions.numpy()) < 0.4


def test_noise_and_blanks_are_told_even_where_their_features_look_ordinary():
    rng, patients = np.random.default_rng(0), np.arange(100)

    def with_pictures(pictures):
        layouts = unfamiliar.measure_layouts(
            F.interpolate(torch.tensor(pictures).float(), (30, 50))
        )
        return drawn(rng, patients)._replace(layouts=layouts.numpy())

    train, val, new = (with_pictures(rng.standard_normal((100, 3, 5, 5))) for _ in range(3))
    detector = Detector.fit(train, patients, val)
    assert np.mean(scores(detector, new) > 1) <= 0.03
    for pictures in rng.standard_normal((100, 3, 30, 50)), rng.standard_normal((100, 3, 1, 1)):
        assert scores(detector, with_pictures(pictures)).min() > 1


def test_images_and_patients_must_both_be_enough():
    enough = [np.arange(99), np.arange(100) // 2, np.arange(490) // 10, np.arange(0)]
    assert list(map(unfamiliar.has_enough_images, enough)) == [False, True, False, False]
