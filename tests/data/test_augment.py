import numpy as np
import pytest
import torch

from fednas.data.augment import Augmentation

RAW = {"mean": (0,), "std": (1 / 255,)}  # leaves pixel values as they are
IMAGE = torch.arange(1, 97, dtype=torch.uint8).reshape(1, 1, 8, 12)


def augmented(count=300, image=IMAGE, **options):
    images = Augmentation(**RAW, **options)(image.repeat(count, 1, 1, 1), np.random.default_rng(0))
    assert images.shape[1:] == image.shape[1:]
    return images[:, 0].numpy()


def distinct(images):
    return {np.round(image).astype(np.uint8).tobytes() for image in images}


def test_each_channel_has_its_own_normalisation():
    pixels = torch.full((1, 2, 1, 1), 255, dtype=torch.uint8)
    normalised = Augmentation(mean=(0.5, 0.2), std=(0.25, 0.4)).normalise(pixels)
    assert normalised.flatten().tolist() == pytest.approx([2, 2])


def test_by_default_nothing_changes():
    assert distinct(augmented(5)) == distinct(IMAGE[0].numpy())


def test_shifts_are_exactly_the_windows_of_the_padded_image():
    padded = np.pad(IMAGE[0, 0].numpy(), 2)
    windows = [padded[top : top + 8, left : left + 12] for top in range(5) for left in range(5)]
    assert distinct(augmented(shift=2)) == distinct(windows)


def test_about_half_are_mirrored():
    images, original = augmented(flip=True), IMAGE[0, 0].numpy()
    assert distinct(images) == distinct([original, original[:, ::-1]])
    assert 0.4 < np.mean(images[:, 0, 0] > 1.5) < 0.6


def test_cutout_blanks_one_square_that_may_overhang():
    holes = augmented(cutout=4) == 0
    rows, columns = holes.any(axis=2), holes.any(axis=1)
    assert (holes == rows[:, :, None] & columns[:, None, :]).all()
    assert set(rows.sum(axis=1)) == set(columns.sum(axis=1)) == {2, 3, 4}


def test_a_resized_crop_shows_a_quarter_of_the_image_or_more():
    ramp = torch.arange(0, 256, 4, dtype=torch.uint8).expand(1, 1, 64, 64)
    across, down = (augmented(image=each, resized_crop=True) for each in (ramp, ramp.mT))
    assert (np.diff(across, axis=2) > -1e-3).all()  # no reflected border shows
    areas = np.ptp(across, axis=(1, 2)) * np.ptp(down, axis=(1, 2)) / 252**2
    assert 0.24 < areas.min() < 0.3
    assert 0.9 < areas.max() < 1.001
