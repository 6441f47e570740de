import numpy as np
import pytest

from fednas.data.echoes import GREY, Echoes, draw
from fednas.errors import FedNASError


def correlation(images, left, right):
    """Of two sets of columns, for each image."""
    values = images[:, 0] - float(GREY)
    return (values[..., left] * values[..., right]).mean((1, 2)) / values.var()


def test_each_sites_label_is_the_sign_of_its_own_echo():
    data = Echoes(sites=("far", "near"), site_images=100, image_size=(8, 32)).load()
    images, labels = data.pixels.open(), data.train.labels
    far = correlation(images, np.arange(16), np.arange(16, 32)) < 0
    near = correlation(images, np.arange(0, 32, 4), np.arange(2, 32, 4)) < 0
    assert data.owners.tolist() == ["far-1"] * 100 + ["near-2"] * 100
    assert labels.tolist() == [*far[:100], *near[100:]]
    assert 0.4 < (far == near).mean() < 0.6


def test_no_closer_pair_of_columns_tells_the_far_class():
    images, _, far = draw(2000, (8, 16))

    def gap(first, second):
        products = correlation(images, [first], [second])
        return abs(products[far == 0].mean() - products[far == 1].mean())

    assert max(gap(x, x + lag) for lag in range(8) for x in range(16 - lag)) < 0.25
    assert min(gap(x, x + 8) for x in range(8)) > 1.5


def test_a_root_is_refused():
    with pytest.raises(FedNASError, match=r"reads no dataset\.root"):
        Echoes(sites=("far",), site_images=4, image_size=8, root="images").load()
