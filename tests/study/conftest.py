import os
import shutil

import pytest

from tests.study.studies import PRELOAD_ALL, Study, write_scans


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """South spells one class otherwise, and lacks another."""
    sites = {"north": ["benign", "cyst", "tumour"], "south": ["Benign", "tumour"]}
    return write_scans(tmp_path_factory.mktemp("scans"), sites)


@pytest.fixture
def study(tmp_path, scans):
    if not shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("nats-server is not installed")
    study = Study(tmp_path, scans, preload=PRELOAD_ALL)
    study.enrol("north", "south")
    yield study
    for command in study.commands:
        command.kill()
