import json
import sys

import pytest

from fednas.cli import main
from fednas.cli.report import after_sweep
from fednas.tracking.wandb_link import WandbLink
from tests.report.made_up import make_run, make_sites_run
from tests.tracking.stand_in import ENTITY


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("fednas.report.page.charts_of", lambda _: ())


def make_sweep(folder, **changes):
    for baseline in ("fedavg", "ditto"):
        for lr, val in ((0.01, 0.6), (0.1, 0.8)):
            name = f"{baseline}-{val * 10:.0f}"
            make_run(folder / name, baseline, lr=lr, val=val, test=val - 0.05, **changes)
            WandbLink(name, "cells", None, [5, 20]).write(folder / name)
    return folder


def test_the_request_holds_the_table_and_the_runs_behind_it(tmp_path, service, logged_in, capsys):
    sweep = make_sweep(tmp_path / "sweep", select="balanced_accuracy")
    assert main(["report", str(sweep), "--wandb"]) == 0
    (request,) = service.variables_of("upsertView")
    assert (request["entityName"], request["projectName"]) == (ENTITY, "cells")
    blocks = json.loads(request["spec"])["blocks"]
    *tables, notes = (each["content"] for each in blocks if each["type"] == "markdown-block")
    for table, name in zip(tables, ("comparison", "differences", "equal-cost"), strict=True):
        assert table == (tmp_path / f"sweep/tables/{name}.md").read_text(encoding="utf-8")
    assert "edge of the grid" in notes

    (chosen,) = (each["metadata"] for each in blocks if each["type"] == "panel-grid")
    assert picked(chosen) == {"FedAvg + adaptation": ["fedavg-8"], "Ditto": ["ditto-8"]}
    curve = chosen["panelBankSectionConfig"]["panels"][1]["config"]
    assert (curve["xAxis"], curve["metrics"]) == ("tested/round", ["tested/test_balanced_accuracy"])
    address = f"{service.url}/{ENTITY}/cells/reports/FedNAS-comparison-on-digits--Vmlldzox"
    assert address in capsys.readouterr().out


def test_one_run_opens_with_its_sites_and_has_no_empty_panel(tmp_path, service, logged_in):
    WandbLink("sites", "cells", None, [0, 20]).write(make_sites_run(tmp_path / "run").folder)
    assert main(["report", str(tmp_path / "run"), "--wandb"]) == 0
    blocks = json.loads(service.variables_of("upsertView")[0]["spec"])["blocks"]
    first = next(each["content"] for each in blocks if each["type"] == "markdown-block")
    assert first.startswith("| Site | Network | Balanced accuracy | Alone (balanced) |")
    (grid,) = (each["metadata"] for each in blocks if each["type"] == "panel-grid")
    panels = [each["config"]["mediaKeys"] for each in grid["panelBankSectionConfig"]["panels"]]
    assert panels == [["candidates"], ["partition"]]


def test_without_the_optional_install_its_command_is_named(
    tmp_path, logged_in, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    assert main(["report", str(make_sweep(tmp_path / "sweep")), "--wandb"]) == 1
    assert "pip install wandb-workspaces" in capsys.readouterr().err
    assert (tmp_path / "sweep/report.html").exists()


def picked(grid):
    def ids(node):
        if "filters" in node:
            return [each for child in node["filters"] for each in ids(child)]
        assert (node["key"], node["op"]) == ({"section": "run", "name": "name"}, "IN")
        return node["value"]

    return {each["name"]: ids(each["filters"]) for each in grid["runSets"]}


@pytest.mark.parametrize(
    ("publish", "changes", "published"),
    [
        (True, {}, 1),
        (False, {}, 0),
        (True, {"dataset__name": "folder"}, 0),
        (True, {"logger__mode": "offline"}, 0),
    ],
)
def test_a_sweep_publishes_only_what_may_leave(
    tmp_path, service, logged_in, publish, changes, published
):
    after_sweep(make_sweep(tmp_path / "sweep", **changes), publish)
    assert len(service.variables_of("upsertView")) == published
    assert bool(service.operations) == bool(published)


def test_without_a_login_only_the_local_report_is_made(tmp_path, service, capsys):
    sweep = make_sweep(tmp_path / "sweep")
    assert main(["report", str(sweep), "--wandb"]) == 1
    assert "wandb login" in capsys.readouterr().err
    assert (sweep / "report.html").exists()
    after_sweep(sweep, publish=True)
    assert (capsys.readouterr().err, service.operations) == ("", [])


def test_a_refusal_fails_the_command_and_not_the_sweep(tmp_path, service, logged_in, capsys):
    service.refusing = "upsertView"
    sweep = make_sweep(tmp_path / "sweep")
    assert main(["report", str(sweep), "--wandb"]) == 1
    assert "Error: W&B did not take the report" in capsys.readouterr().err
    after_sweep(sweep, publish=True)
    assert "Warning: The W&B Report is not published" in capsys.readouterr().err


def test_one_confidential_run_keeps_a_sweeps_whole_report_offline(tmp_path, service, logged_in):
    make_run(tmp_path / "sweep/public")
    make_run(tmp_path / "sweep/confidential", dataset__name="folder")
    after_sweep(tmp_path / "sweep", publish=True)
    assert service.operations == []
