import stat
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta, kstest

from fednas.errors import Damaged
from fednas.secure import masks
from fednas.secure.keys import KEYS_FILE, SiteKeys, comparison_code, derive, set_up_simulated
from fednas.secure.rotation import Rotation


@pytest.fixture
def keys(tmp_path):
    set_up_simulated(folders := [tmp_path / name for name in "abc"])
    return [SiteKeys.load(folder) for folder in folders]


def test_a_mask_is_chacha20s_published_stream_across_blocks():
    words = np.zeros(masks.BLOCK_WORDS + 16, masks.WORD)
    masks.add_mask(words, bytes(32), 1)
    assert words[:4].tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1
    assert not np.array_equal(words[:16], words[-16:])
    masks.add_mask(words, bytes(32), -1)
    assert not words.any()


def test_values_that_could_overflow_their_total_are_refused_and_never_clipped():
    for sites in (2, 3, 50):
        largest = np.array([8.0, -8.0]) / masks.step_sizes(np.array([3]), sites)
        words = masks.to_words(largest, sites) * np.uint32(sites)
        np.testing.assert_array_equal(masks.from_words(words), sites * largest)
        for bad in (4.0, np.nan):
            with pytest.raises(ValueError, match="do not fit"):
                masks.to_words(bad * largest, sites)


def test_sites_share_the_first_ones_rotation_secret_and_each_pair_a_secret_of_its_own(keys):
    first, second, third = keys
    assert first.rotation_secret == second.rotation_secret == third.rotation_secret
    assert first.pair_secret(1) == second.pair_secret(0) != first.pair_secret(2)
    assert derive(b"a", b"bc", b"d") != derive(b"a", b"b", b"cd")


def test_a_sealed_secret_opens_for_its_receiver_and_label_alone(keys):
    sealed = keys[0].seal(b"s" * 32, 1, b"label")
    assert keys[1].unseal(sealed, 0, b"label") == b"s" * 32
    assert sealed != keys[1].seal(b"s" * 32, 0, b"label")  # so each direction has its own key
    for site, label in (keys[2], b"label"), (keys[1], b"other"):
        with pytest.raises(ValueError, match="not from the site"):
            site.unseal(sealed, 0, label)


def test_the_code_changes_with_any_key(keys):
    swapped = replace(
        keys[0], public_keys=(*keys[0].public_keys[:2], SiteKeys.generate().public_key)
    )
    codes = [comparison_code(each.public_keys) for each in (*keys, swapped)]
    assert codes[0] == codes[1] == codes[2] != codes[3]


def test_keys_are_their_owners_alone_and_last(keys, tmp_path):
    assert stat.S_IMODE((tmp_path / "a" / KEYS_FILE).stat().st_mode) == 0o600
    set_up_simulated([tmp_path / name for name in "abc"])
    assert SiteKeys.load(tmp_path / "b") == keys[1]
    with pytest.raises(Damaged, match="other keys"):
        SiteKeys.load(tmp_path)


def test_a_rotation_is_orthogonal_and_weights_turn_back():
    rng, rotation = np.random.default_rng(0), Rotation(bytes(32), 150)
    matrix = rotation.rotate(np.eye(150))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(150), atol=1e-12)
    rows, weights = rng.normal(size=(5, 150)), rng.normal(size=(150, 3))
    np.testing.assert_allclose(
        rotation.rotate(rows) @ weights, rows @ rotation.rotate_back(weights)
    )


def test_rotations_are_uniform():
    matrices = np.array([Rotation(n.to_bytes(32), 4).rotate(np.eye(4)) for n in range(1500)])
    # Each entry is a coordinate of a uniform point on the sphere in four dimensions.
    for entries in matrices.reshape(-1, 16).T:
        assert kstest((entries + 1) / 2, beta(1.5, 1.5).cdf).pvalue > 1e-3
    assert np.mean(np.linalg.det(matrices) > 0) == pytest.approx(0.5, abs=0.05)
