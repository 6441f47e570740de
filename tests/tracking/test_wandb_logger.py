import json
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

from fednas.config import composed
from fednas.store.files import read_csv, write_csv
from fednas.store.stored import StoredRun
from fednas.tracking import wandb_client
from fednas.tracking.wandb_link import WandbLink
from fednas.tracking.wandb_logger import WandbLogger
from tests.report.made_up import make_run, make_sites_run
from tests.tracking.stand_in import ENTITY


@pytest.fixture
def messages(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("fednas.tracking")
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(logging.NOTSET)


def offline_files(folder):
    return sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)


def read_back(file):
    """The records that W&B's own reader finds, by type."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    environment = os.environ | {"WANDB_MODE": "offline"}
    printed = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
    records = {}
    for record in map(json.loads, printed.splitlines()):
        records.setdefault(record["type"], []).append(record[record["type"]])
    return records


def column(rows, name):
    return [row[name] for row in rows if name in row]


def history(records):
    return [record["item"] for record in records["history"]]


def track(made, first=0, last=None):
    """Log a made-up run as a real one does, from one row of metrics.csv to another."""
    path, rows = made.folder / "metrics.csv", made.metrics
    lines = read_csv(path)
    (made.folder / "checkpoint").mkdir(exist_ok=True)
    with WandbLogger().track(made.folder, made.config) as tracker:
        for at in range(first, last or len(rows)):
            write_csv(path, lines[: at + 2])
            tracker.log_round(rows[at]["phase"], rows[at])
        write_csv(path, lines)
        if last is None:
            tracker.log_result(StoredRun(made.folder))
    return made.folder


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("fednas.report.figures.single_run_charts", lambda _: ())


def test_it_is_the_default_logger():
    assert composed([])["logger"]["name"] == "wandb"


def test_without_a_login_the_whole_run_is_kept_offline(run, service, messages, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_RUN_GROUP", "g" * 129)  # one more than the service takes
    ended = run("logger=wandb", "dataset.limit=60", "partition=iid", "rounds=1", out="a run")
    assert service.operations == []
    assert "wandb:" not in capfd.readouterr().err

    (file,) = offline_files(ended.folder)
    (hint,) = (line for line in messages if "wandb sync" in line)
    assert shlex.split(hint.partition("upload it: ")[2]) == ["wandb", "sync", str(file.parent)]
    records = read_back(file)
    started = records["run"][0]
    assert (len(started["run_group"]), started["run_group"][:120]) == (128, "g" * 119 + "-")
    assert started["display_name"] == "a run"
    assert started["config"]["update"] == ended.config | {"_wandb": {}}
    for phase in ("search", "retrain"):
        rows = [row for row in ended.metrics if row["phase"] == phase]
        for name in ("round", "train_loss", "val_accuracy"):
            assert column(history(records), f"{phase}/{name}") == column(rows, name)
        axes = {each.get("glob_name"): each.get("step_metric") for each in records["metric"]}
        assert axes[f"{phase}/*"] == f"{phase}/round"
    tests = column(ended.metrics, "test_accuracy")
    assert column(history(records), "tested/test_accuracy") == tests
    summary = [each["update"] for each in records["summary"]]
    assert column(summary, "test_accuracy") == [ended.results["test_accuracy"]]

    files = file.parent / "files"
    table = json.loads((files / column(history(records), "clients.path")[0]).read_text())
    assert table["data"] == [list(client.values()) for client in ended.results["clients"]]
    for picture in ("partition", "cells"):
        path = files / column(history(records), f"{picture}.path")[0]
        assert path.read_bytes().startswith(b"\x89PNG")
    (artifact,) = (each for each in records["artifact"] if each["type"] == "genotype")
    (entry,) = artifact["manifest"]["contents"]
    assert json.loads(Path(entry["local_path"]).read_text()) == ended.results["genotype"]
    assert records["exit"][0]["exit_code"] == 0


def test_offline_a_resumed_run_keeps_its_id_and_has_every_round(tmp_path, no_pictures):
    made = make_run(tmp_path / "run", "fednas", mode__name="transfer", rounds=1, retrain__rounds=3)
    first = WandbLink.read(track(made, last=2)).id
    records = read_back(offline_files(track(made, first=2))[-1])
    assert records["run"][0]["run_id"] == first
    assert column(history(records), "search/round") == [1]
    assert column(history(records), "retrain/round") == [1, 2, 3]
    assert column(history(records), "tested/round") == [1, 2, 3]


def test_online_a_resumed_run_continues_and_sends_each_round_once(
    tmp_path, service, logged_in, no_pictures
):
    made = make_run(tmp_path / "run", rounds=4)
    track(made, last=2)
    link = WandbLink.read(track(made, first=2))
    assert (list(service.history), link.entity) == ([link.id], ENTITY)
    assert column(service.history[link.id], "train/round") == [1, 2, 3, 4]
    assert not offline_files(made.folder)


def test_a_run_of_sites_logs_round_0_its_budgets_and_its_networks(tmp_path, no_pictures, messages):
    made = make_sites_run(tmp_path / "run")
    results = made.results
    results["clients"][1]["budget"] = {}  # a site without a limit
    results["clients"][1] |= {
        "gain_balanced_accuracy_low": -0.01,
        "gain_balanced_accuracy_high": 0.2,
    }
    (made.folder / "results.json").write_text(json.dumps(results))
    header = ["phase", "round", "test_accuracy", "test_balanced_accuracy"]
    write_csv(made.folder / "metrics.csv", [header, ["train", 0, 0.8, 0.7]])
    (file,) = offline_files(track(made))
    records = read_back(file)
    rows = history(records)
    summary = [each["update"] for each in records["summary"]]
    assert column(summary, "test_balanced_worst_tenth") == [0.75]  # as in the report
    assert column(rows, "tested/test_balanced_accuracy") == [0.7]
    table = json.loads((file.parent / "files" / column(rows, "clients.path")[0]).read_text())
    assert {"8 MB, 5 ms", "mobilenetv3_small_100.lamb_in1k at 160 px"} <= set(
        map(str, table["data"][0])
    )
    assert table["data"][1][table["columns"].index("budget")] is None
    assert [row[table["columns"].index("gain_text")] for row in table["data"]] == [
        "cannot tell: no interval",
        "+10.00 (−1.00 to +20.00), no clear difference",
        None,
    ]
    assert len(messages) == 1  # how to sync, and no warning


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_the_machines_name_is_not_recorded(tmp_path, service, logged_in, monkeypatch, mode):
    monkeypatch.setattr("socket.gethostname", lambda: "ward-seven")
    made = make_run(tmp_path / "run")
    with WandbLogger(mode=mode).track(made.folder, made.config | {"logger": {"mode": mode}}):
        pass
    (file,) = made.folder.glob("wandb/*run-*/*.wandb")
    assert bool(service.operations) == (mode == "online")
    assert b"ward-seven" not in file.read_bytes()
    assert "ward-seven" not in json.dumps(service.operations)


def test_another_result_is_another_wandb_run(tmp_path):
    def id_of(**changes):
        made = make_run(tmp_path / "run", **changes)
        with WandbLogger().track(made.folder, made.config):
            return WandbLink.read(made.folder).id

    first, started_over = id_of(), id_of()
    (tmp_path / "run/checkpoint").mkdir()
    resumed, extended = id_of(), id_of(rounds=9)
    assert resumed == started_over
    assert len({first, started_over, extended}) == 3


@pytest.mark.parametrize(
    ("dataset", "mode", "online"),
    [
        ("cifar10", "auto", True),
        ("cifar10", "offline", False),
        ("folder", "auto", False),
        ("table", "auto", False),
        ("tensors", "auto", False),
        ("folder", "online", True),
    ],
)
def test_own_data_stays_offline_unless_asked(tmp_path, service, logged_in, dataset, mode, online):
    made = make_run(tmp_path / "run", dataset__name=dataset, logger__mode=mode)
    with WandbLogger(mode=mode).track(made.folder, made.config):
        pass
    assert bool(service.operations) == online
    assert bool(offline_files(made.folder)) != online


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb_mode_has_the_last_word(tmp_path, service, logged_in, monkeypatch, mode):
    monkeypatch.setenv("WANDB_MODE", mode)
    made = make_run(tmp_path / "run", logger__mode="online")
    with WandbLogger(mode="online").track(made.folder, made.config):
        pass
    assert service.operations == []
    assert (made.folder / "wandb").exists() == (mode == "offline")


def test_a_key_in_netrc_is_a_login(service):
    assert not wandb_client.logged_in()
    netrc = Path(os.environ["NETRC"])
    netrc.parent.mkdir(exist_ok=True)
    netrc.write_text(f"machine 127.0.0.1:{service.server_port} login user password {'0' * 40}\n")
    assert wandb_client.logged_in()
    assert service.operations == []


def test_error_reporting_is_off(monkeypatch):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setattr(wandb, "setup", lambda settings: None)
    assert not wandb_client.import_wandb().env.error_reporting_enabled()


@pytest.mark.parametrize("refused", ["query", "UpsertBucket"])
def test_a_refusing_service_sends_the_run_offline(tmp_path, service, logged_in, messages, refused):
    service.refusing = refused
    ended = make_run(tmp_path / "run")
    track(ended, last=1)
    assert any("logs offline" in line for line in messages)
    (file,) = offline_files(ended.folder)
    assert WandbLink.read(ended.folder).id in file.name
    assert b"train/val_accuracy" in file.read_bytes()


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failure_is_only_a_warning(tmp_path, monkeypatch, messages, broken, no_pictures):
    def fail(*_, **__):
        raise RuntimeError("it broke")

    with monkeypatch.context() as patch:
        patch.setattr(broken, fail)
        track(make_run(tmp_path / "run"))
    assert 1 <= sum("it broke" in line for line in messages) <= 3
