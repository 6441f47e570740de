"""A stored run's data is read and split as its release did, and sound data has its pixels."""

from pathlib import Path

import pytest
import yaml

from tests.data.cases import FAULTY, SOUND, fingerprints, loaded, reader

FIXTURES = Path(__file__).parents[1] / "fixtures"
EARLIER, THIRD = (
    yaml.safe_load((FIXTURES / name).read_bytes())
    for name in ("data-fingerprints.yaml", "data-fingerprints-931ba58.yaml")
)
BENCHMARKS = ("digits", "cifar_batches", "landmarks")


@pytest.mark.parametrize("name", SOUND | FAULTY)
def test_fingerprints(name, tmp_path):
    by_version = EARLIER.get(name, {}) | THIRD.get(name, {})
    module, root, settings = (SOUND | FAULTY)[name](tmp_path / "data")
    for version, released in by_version.items():
        assert fingerprints(reader(module, root, **settings, decoding=version).load()) == released
    if name in SOUND:
        images, *splits = fingerprints(reader(module, root, **settings).load())
        assert images == by_version[2][0]
        assert (splits == by_version[2][1:]) == (name in BENCHMARKS)


def test_an_old_run_is_told_of_its_copies(tmp_path):
    (warning,) = loaded("copies_in_declared_splits", tmp_path, decoding=2).warnings
    assert warning.startswith("40 images have copies")
