import hashlib
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fednas.cli.sweep.folders import job_folder, job_name


def test_plain_values_are_kept_as_typed():
    values = {"baseline": "ditto", "partition.alpha": 0.5, "clip": None, "class_weights": True}
    assert job_name(values) == "baseline=ditto,partition.alpha=0.5,clip=null,class_weights=true"


@settings(max_examples=40)
@given(st.lists(st.text(), min_size=2, max_size=2, unique=True), st.integers(1, 9))
def test_any_two_values_get_two_portable_folders(values, axes):
    names = {job_name({f"key{axis}": value for axis in range(axes)}) for value in values}
    assert len(names) == 2
    for name in names:
        assert len(name.encode()) < 90
        assert not re.search(r'[<>:"/\\|?*\x00-\x1f]|[. ]$', name)


@pytest.mark.parametrize(
    ("values", "changes", "folder"),
    [
        ({"lr": 0.1, "seed": 0}, {}, "long"),
        ({"lr": 0.1, "seed": 1}, {"seed": 1}, "lr=0.1,seed=1"),
        ({"lr": 0.1}, {"rounds": 7}, "short"),
        ({"lr": 0.1}, {"rounds": 20, "threads": 2}, "long"),
        ({"lr": 0.1}, {"rounds": 2}, "lr=0.1"),
        ({"rounds": 7}, {"rounds": 7}, "rounds=7"),
        ({"threads": 2}, {"threads": 2}, "threads=2"),
        ({"executor": "dask"}, {"executor": {"name": "dask"}}, "executor=dask"),
    ],
)
def test_a_job_finds_its_run_under_another_name(tmp_path, values, changes, folder):
    config = {"lr": 0.1, "seed": 0, "rounds": 10, "retrain": {"rounds": 3}, "threads": 1}
    config["executor"] = {"name": "auto"}
    for name, content in {"short": config | {"rounds": 5}, "long": config, "junk": "?"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(content))
    assert job_folder(tmp_path, values, config | changes) == tmp_path / folder


@pytest.mark.parametrize("axes", [5, 9])
def test_a_stored_sweeps_longer_name_stays_the_jobs_own(tmp_path, axes):
    """Also if it holds other settings, so that the job is refused and not run a second time."""
    values = {f"search.train_weight{axis}": 1 for axis in range(axes)}
    name = ",".join(f"{key}=1" for key in values)
    if len(name) > 160:
        name = f"{name[:160]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    assert len(job_folder(tmp_path, values, {}).name) == 89
    (tmp_path / name).mkdir()
    assert job_folder(tmp_path, values, {}).name == name
