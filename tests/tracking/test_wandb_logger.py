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
from fednas.stopping import Stopped
from fednas.tracking import wandb_client
from fednas.tracking.wandb_link import Link
from fednas.tracking.wandb_logger import WandbLogger
from fednas.tracking.wandb_tracker import WandbTracker
from tests.report.made_up import make_run
from tests.tracking.stand_in import ENTITY

FEDAVG = ("logger=wandb", "baseline=fedavg")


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


def stop_after(monkeypatch, *place):
    log_round = WandbTracker.log_round

    def stopping(tracker, phase, row):
        log_round(tracker, phase, row)
        if (phase, row["round"]) == place:
            monkeypatch.setattr(WandbTracker, "log_round", log_round)
            raise Stopped(2)

    monkeypatch.setattr(WandbTracker, "log_round", stopping)


def test_it_is_the_default_logger():
    assert composed([])["logger"]["name"] == "wandb"


def test_without_a_login_the_whole_run_is_kept_offline(run, service, messages, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_RUN_GROUP", "my sweep")
    ended = run("logger=wandb", out="a run")
    assert service.operations == []
    assert "wandb:" not in capfd.readouterr().err

    (file,) = offline_files(ended.folder)
    (hint,) = (line for line in messages if "wandb sync" in line)
    assert shlex.split(hint.partition("upload it: ")[2]) == ["wandb", "sync", str(file.parent)]
    records = read_back(file)
    started = records["run"][0]
    assert (started["run_group"], started["display_name"]) == ("my sweep", "a run")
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


def test_offline_a_resumed_run_keeps_its_id_and_has_every_round(run, tmp_path, monkeypatch):
    overrides = "logger=wandb", "mode=transfer", "rounds=1", "retrain.rounds=3", "dataset.limit=60"
    overrides += ("partition=iid",)
    stop_after(monkeypatch, "retrain", 1)
    with pytest.raises(Stopped):
        run(*overrides)
    first = Link.read(tmp_path / "run").id
    records = read_back(offline_files(run(*overrides).folder)[-1])
    assert records["run"][0]["run_id"] == first
    assert column(history(records), "search/round") == [1]
    assert column(history(records), "retrain/round") == [1, 2, 3]
    assert column(history(records), "tested/round") == [1, 2, 3]


def test_online_a_resumed_run_continues_and_sends_each_round_once(
    run, service, logged_in, monkeypatch
):
    stop_after(monkeypatch, "train", 2)
    with pytest.raises(Stopped):
        run(*FEDAVG, "rounds=4")
    ended = run(*FEDAVG, "rounds=4")
    link = Link.read(ended.folder)
    assert (list(service.history), link.entity) == ([link.id], ENTITY)
    assert column(service.history[link.id], "train/round") == [1, 2, 3, 4]
    assert not offline_files(ended.folder)


def test_another_result_is_another_wandb_run(tmp_path):
    def id_of(**changes):
        made = make_run(tmp_path / "run", **changes)
        with WandbLogger().track(made.folder, made.config):
            return Link.read(made.folder).id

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
    assert not wandb_client.client().env.error_reporting_enabled()


@pytest.mark.parametrize("refused", ["query", "UpsertBucket"])
def test_a_refusing_service_sends_the_run_offline(run, service, logged_in, messages, refused):
    service.refusing = refused
    ended = run(*FEDAVG)
    assert any("logs offline" in line for line in messages)
    (file,) = offline_files(ended.folder)
    assert Link.read(ended.folder).id in file.name
    assert b"train/val_accuracy" in file.read_bytes()


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failure_never_ends_training(run, monkeypatch, messages, broken):
    def fail(*_, **__):
        raise RuntimeError("it broke")

    with monkeypatch.context() as patch:
        patch.setattr(broken, fail)
        assert run(*FEDAVG, "rounds=4").results["status"] == "finished"
    assert 1 <= sum("it broke" in line for line in messages) <= 2


def test_long_names_keep_within_the_services_limit(run, service, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_GROUP", "g" * 129)
    ended = run("logger=wandb", "baseline=fedavg", "rounds=1", out="n" * 129)
    started = read_back(*offline_files(ended.folder))["run"][0]
    for name, letter in ((started["run_group"], "g"), (started["display_name"], "n")):
        assert (len(name), name[:120]) == (128, letter * 119 + "-")
