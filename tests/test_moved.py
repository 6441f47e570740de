"""Released names keep working."""

import pickle
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from fednas import moved

NAMES = Path(__file__).parent / "fixtures" / "release-0.1.0" / "names.yaml"
RELEASED = yaml.safe_load(NAMES.read_bytes())


def test_every_released_function_class_and_method_is_still_there():
    assert len(RELEASED) > 150
    for name, members in RELEASED.items():
        module = import_module(name)
        for member in members.split():
            assert attrgetter(member)(module) is not None


def test_an_old_path_gives_the_same_module_as_the_new_one():
    import fednas.outputs.report.figures.cells
    from fednas.outputs import stored

    from fednas import experiment

    assert experiment is import_module("fednas.running.experiment")
    assert stored.__spec__.name == stored.__name__ == "fednas.store.stored"
    assert fednas.outputs.report.figures.cells is import_module("fednas.report.figures.cells")
    assert pickle.loads(b"cfednas.outputs.stored\nStoredRun\n.") is stored.StoredRun


@pytest.mark.parametrize("name", ["fednas.outputs.nothing", "fednas.outputs.report.nothing"])
def test_a_path_that_never_was_is_an_import_error(name):
    with pytest.raises(ModuleNotFoundError, match=name):
        import_module(name)


def test_the_table_holds_released_paths_only_and_reads_both_ways():
    assert {f"fednas.{old}" for old in (*moved.MOVED, *moved.SPLIT)} <= RELEASED.keys()
    for name in RELEASED:
        assert moved.released_name(moved.current_name(f"{name}.Thing")) == f"{name}.Thing"
    assert moved.current_name("plan.Thing") == "plan.Thing"
