"""Bad input gets a short message with its cause and fix, a failing exit code, and no files."""

import errno
import logging
import os

import pytest
import yaml

from fednas.cli import main
from fednas.data.digits import Digits
from fednas.errors import FedNASError
from fednas.store.folder import RunFolder
from tests import support
from tests.runs import FEDAVG


@pytest.fixture
def fednas(tmp_path, capsys, monkeypatch):
    """The exit code and the two streams of a command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEDNAS_TRACEBACK", raising=False)
    for name in ("handlers", "propagate"):  # so that they are put back
        logger = logging.getLogger("fednas")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def tiny(*overrides):
    return support.tiny(*FEDAVG, "rounds=1", "out=run", *overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("round=3", "Did you mean rounds?"),
        ("+foo=1", "foo is not a setting"),
        ("dataset=cifar", "There is no dataset=cifar. Choose from cifar10, cifar100"),
        ("rounds=abc", "rounds=abc: should be a whole number"),
        ("lr=0,1", "add -m"),
        ("lr=${nope}", "'nope' not found"),
        ("logger=null", "such as logger=none"),
        ("mode=3", "not null or a number"),
        ("dataset.augment.std=[1,1,1]", "dataset.augment.std has 3 values"),
        ("dataset.augment.mean=[]", "dataset.augment.mean has 0 values"),
        ("device=gpu", "Use auto, cpu"),
        ("partition.clients=1000", "Use partition.clients="),
        ("clients_per_round=9", "Use clients_per_round=3 or fewer"),
        ("mode=retrain genotype=[bold]Müller(2)", "no genotype file '[bold]Müller(2)'"),
        ("baseline=ditto", "Add mode=personalized"),
        ("--rounds=3", "no option --rounds. Write settings without dashes"),
    ],
)
def test_bad_settings_are_explained_and_leave_no_files(fednas, overrides, message):
    code, _, errors = fednas(*tiny(*overrides.split()))
    assert code == 1
    (line,) = errors.splitlines()
    assert message in line
    assert not os.listdir()


def test_a_mistyped_command_lists_the_commands(fednas):
    code, _, errors = fednas("reprot", "runs")
    assert code == 1
    assert "no command 'reprot'. Choose from resume, prepare, report" in errors


def test_help_needs_no_dashes(fednas):
    code, said, _ = fednas("help")
    assert code == 0
    assert "fednas key=value" in said
    assert said.count("darts, nasbench201, resnet\n") == 1


def test_a_run_prints_its_summary_and_so_does_a_finished_one(fednas):
    folder = "X-rays (2024) [red]Müller"
    arguments = tiny("mode=retrain", "genotype=DARTS_V2", "retrain.rounds=1", f"out={folder}")
    code, first, errors = fednas(*arguments)
    assert (code, errors) == (0, "")
    summary = first[first.index("Normal cell") :]
    assert "node 5 = skip_connect(0) + dil_conv_3x3(2)" in summary
    assert "Test accuracy" in summary
    assert summary.endswith(f"{folder}\n")
    code, again, errors = fednas(*arguments)
    assert (code, errors) == (0, "")
    assert "finished already" in again
    assert again.endswith(summary)
    assert os.listdir() == [folder]


def test_a_diverged_run_fails_and_keeps_its_results(fednas):
    code, output, errors = fednas(*tiny("lr=1e30", "clip=null", "local_epochs=3"))
    assert code == 1
    assert "Diverged" in output
    assert "Lower lr" in errors
    assert os.path.isfile("run/results.json")


def test_a_folder_that_is_a_file_or_in_use_is_refused(fednas, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to file: it is a file" in fednas(*tiny("out=file"))[2]
    assert "Choose another out=" in fednas(*tiny("out=file/run"))[2]
    with RunFolder(tmp_path / "run").locked():
        code, _, errors = fednas(*tiny("overwrite=true"))
    assert code == 1
    assert "Another run is using run" in errors


def failing_with(monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr(Digits, "read", fail)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Lower batch_size"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "Lower batch_size"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "Lower batch_size"),
        (PermissionError(errno.EACCES, "Permission denied", "data"), "Permission denied: data"),
    ],
)
def test_a_shortage_of_the_machine_is_explained(fednas, monkeypatch, error, message):
    failing_with(monkeypatch, error)
    code, _, errors = fednas(*tiny())
    assert code == 1
    assert message in errors


def test_a_fault_of_ours_keeps_its_traceback_and_so_does_any_error_on_request(fednas, monkeypatch):
    failing_with(monkeypatch, KeyError("ours"))
    with pytest.raises(KeyError):
        fednas(*tiny())
    monkeypatch.setenv("FEDNAS_TRACEBACK", "1")
    with pytest.raises(FedNASError):
        fednas(*tiny("rounds=0"))


def test_cfg_shows_the_settings_and_runs_nothing(fednas):
    plain, resolved = (fednas("model.cells=7", "--cfg", "job", *x)[1] for x in ([], ["--resolve"]))
    assert yaml.safe_load(plain)["retrain"]["cells"] == "${model.cells}"
    assert yaml.safe_load(resolved)["retrain"]["cells"] == 7
    assert not os.listdir()
