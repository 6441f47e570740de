import pytest

from fednas.cli import main
from tests import support


@pytest.fixture
def sweep(tmp_path):
    """Runs a tiny sweep into tmp_path/sweep, and gives the exit code."""

    def sweep(*overrides):
        fixed = "baseline=fedavg", "dataset.limit=60", "partition=iid", f"out={tmp_path / 'sweep'}"
        return main(["-m", *support.tiny(*fixed, *overrides)])

    return sweep


@pytest.fixture
def jobs(tmp_path):
    """The finished jobs' folders, each with the time at which its results were written."""
    return lambda: {
        path.parent.name: path.stat().st_mtime_ns
        for path in (tmp_path / "sweep").glob("*/results.json")
    }
