import gc
import os
import shutil
import socket
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from sklearn import datasets

from fednas.store.stored import StoredRun
from tests import support
from tests.backbones import tiny_search
from tests.runs import warnings_given

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_OFFLINE="1")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # each collection would otherwise visit the libraries' million objects


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDNAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    """A test that would look up another host fails instead."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        if host not in (None, "127.0.0.1", "localhost", "::1"):
            pytest.fail(f"tests may not reach {host}")
        return look_up(host, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture(scope="session", autouse=True)
def digits_read_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "load_digits", cache(datasets.load_digits))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDNAS_TEST_DATA")
    if not folder:
        pytest.skip("FEDNAS_TEST_DATA does not name a folder with the real data")
    return Path(folder)


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """The settings of a tiny search among backbones, whose weights are random."""
    return tiny_search(tmp_path_factory.mktemp("backbones"))


@pytest.fixture
def warnings():
    with warnings_given() as messages:
        yield messages


@pytest.fixture
def run(tmp_path):
    """Runs a tiny experiment on digits in this process: `run("baseline=fedavg", out="b")`."""

    def run(*overrides, out="run"):
        return support.run(tmp_path / out, *overrides)

    return run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """As `run`, but all tests that ask for the same settings share one run. Never write to it."""
    runs = {}

    def finished(*overrides):
        if (key := frozenset(support.tiny(*overrides))) not in runs:
            runs[key] = support.run(tmp_path_factory.mktemp("finished") / "run", *overrides)
        return runs[key]

    return finished


@pytest.fixture
def copied(finished, tmp_path):
    """A copy of such a run, in the folder that `run` uses."""
    return lambda *each: StoredRun(shutil.copytree(finished(*each).folder, tmp_path / "run"))
