"""A stored run's data is read as its release read it, and sound data as it always was."""

from pathlib import Path

import pytest
import yaml

from tests.data.cases import FAULTY, SOUND, fingerprints, loaded

RELEASED = yaml.safe_load(
    (Path(__file__).parents[1] / "fixtures/data-fingerprints.yaml").read_bytes()
)


@pytest.mark.parametrize("name", SOUND | FAULTY)
def test_fingerprints(name, tmp_path):
    for version, released in RELEASED[name].items():
        assert fingerprints(loaded(name, tmp_path / "data", decoding=version)) == released
    if name in SOUND:
        assert fingerprints(loaded(name, tmp_path / "data")) == RELEASED[name][2]


def test_an_old_run_is_told_of_its_copies(tmp_path):
    (warning,) = loaded("copies_in_declared_splits", tmp_path, decoding=2).warnings
    assert warning.startswith("40 images have copies")
