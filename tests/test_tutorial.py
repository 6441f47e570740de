"""The tutorial's commands run as the page has them, and print the lines that it shows."""

import re
import shlex
from pathlib import Path

import wandb

from fednas.cli import main
from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")
# Appended to each command that trains. A later setting replaces an earlier one.
TINY = (
    *("dataset.limit=40", "partition=iid", "partition.clients=2", "rounds=1", "retrain.rounds=1"),
    *("model.channels=2", "model.cells=1", "search.candidates=[avg_pool_3x3,skip_connect]"),
    *("device=cpu", "executor=inline"),
)
# The first words of a line of output, up to the end of its column, a number or a punctuation mark.
LABEL = re.compile(r"^W&B: logged offline|^[^\W\d]+(?: [^\W\d]+)*", re.MULTILINE)


def shrunk(arguments):
    if arguments[0] == "report":
        return arguments
    if arguments[0] == "-m":
        return [*arguments, *TINY, "lr=0.1", "seed=0"]
    is_about_logging = any(argument.startswith("logger.") for argument in arguments)
    return [*arguments, *TINY, "report=false", *([] if is_about_logging else ["logger=none"])]


def test_each_step_runs_and_prints_what_the_page_shows(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)  # most of a report's time
    request.addfinalizer(wandb.teardown)
    steps = re.split(r"^## \d\. ", PAGE, flags=re.MULTILINE)[1:]
    assert len(steps) == PAGE.count("```sh") == 5
    for step in steps:
        (command,) = re.findall(r"```sh\npython run\.py (.*?)```", step, re.DOTALL)
        assert main(shrunk(shlex.split(command.replace("\\\n", "")))) == 0, command
        printed = "".join(capsys.readouterr())
        shown = "".join(re.findall(r"```text\n(.*?)```", step, re.DOTALL))
        labels = set(LABEL.findall(shown))
        assert labels
        assert {label for label in labels if label not in printed} == set(), command

    assert Path("runs/sweep/report.html").is_file()
    assert Path("runs/comparison/tables/summary.tex").is_file()
    assert list(Path("runs/tracked/wandb").glob("offline-run-*"))
