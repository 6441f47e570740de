"""Whole studies: each command is a process, and the server is the real one."""

import csv
import json
import os
import re
import shutil
import signal

import numpy as np
import psutil
import pytest

import fednas
from fednas.cli import main
from fednas.study import disclosure
from tests.backbones import ONE
from tests.runs import timeless
from tests.study.lines import proxy_to
from tests.study.studies import DITTO, QUIET, SMALL, write_scans
from tests.test_third_release import COMMANDS, copy_release

SEARCH = (*SMALL, "rounds=2", "model.channels=2", "model.cells=1", "batch_size=32")
SEARCH += ("search.candidates=[none,skip_connect,dil_conv_3x3]",)
SAME = ("state_sha256", "val_accuracy", "test_accuracy", "auroc", "classes", "clients", "sites")


def assert_same(real, simulated):
    assert timeless([real[key] for key in SAME]) == timeless([simulated[key] for key in SAME])


def assert_told(study, site, output):
    """The site's banner has a line for every field and array that it sent."""
    settings = json.loads((study.folder / site / "study.json").read_bytes())["config"]["settings"]
    for line in disclosure.coordinator_learns(settings, 5):
        assert " ".join(line.split()) in " ".join(output.split())
    told = {name for each in disclosure.disclosures(settings) for name in each.names}
    messages = list(study.sent_by(site))
    for kind, fields, arrays in messages:
        names = {f"{name.partition(':')[0]}[]" for name in arrays}
        if names == {"flat[]"} and sum(array.size for array in arrays.values()) <= 3:
            names = {"scores[]"}
        assert fields.keys() | names <= told, kind
    with (study.folder / site / "messages.csv").open() as file:
        assert len(messages) == sum(row["direction"] == "sent" for row in csv.DictReader(file))


@pytest.mark.parametrize(
    "settings",
    [SEARCH, (*SEARCH, "mode=global", "retrain.rounds=2")],
    ids=["personalized", "global"],
)
def test_the_papers_search_gives_its_simulations_answer(study, settings):
    settings = {each.partition("=")[0]: each for each in settings}.values()
    keep = "--keep-messages"
    commands = [study.join("north", keep), study.serve(*settings), study.join("south")]
    outputs = [each.ends() for each in commands]
    assert_same(study.results, simulated := study.simulated(*settings))
    assert study.results["bytes_up"] == simulated["bytes_up"]
    assert "a supernet of 2 channels and 1 cell" in outputs[0]
    assert_told(study, "north", outputs[0])
    codes = [re.search("keys is ([0-9A-F ]+)", output)[1] for output in outputs[::2]]
    assert codes[0] == codes[1]

    # The site's own model lies with it, and the coordinator has neither that nor a file's name.
    model = fednas.load_model(study.folder / "south")
    assert [name.lower() for name in model.classes] == ["benign", "cyst", "tumour"]
    assert not (study.folder / "run" / "sites").exists()
    stored = b"".join(x.read_bytes() for x in (study.folder / "run").rglob("*") if x.is_file())
    assert str(study.scans).encode() not in stored
    assert b".png" not in stored
    keys = json.loads((study.folder / "north/keys.json").read_bytes())
    kits = b"".join(x.read_bytes() for x in study.kits.rglob("*") if x.is_file())
    for secret in keys["private_key"], keys["rotation_secret"]:
        assert secret.encode() not in stored + kits
    assert b"north" not in (study.folder / "south/model.json").read_bytes()


def test_the_search_among_backbones_gives_its_simulations_answer(study, backbones, capsys):
    _, _, size, weights, *space = backbones
    settings = (
        "experiment=sites",
        size,
        weights,
        *space,
        *ONE[:2],
        *QUIET,
        "tuning=lora",
        "rounds=1",
    )
    settings += ("search.budgets={north:[1MB,1000ms],south:2.3MMAC}",)
    settings += ("privacy.repeatable=true",)  # the rotation is then the simulation's
    own = weights, "--allow-plain", "--keep-messages"
    commands = [study.serve(*settings), study.join("north", *own), study.join("south", *own)]
    outputs = [command.ends() for command in commands]
    assert_told(study, "north", outputs[1])
    real, simulated = study.results, study.simulated(*settings)
    for ours, theirs in zip(real["clients"], simulated["clients"], strict=True):
        assert 0 < ours.pop("megabytes") - theirs.pop("megabytes") < 0.002  # a card has each origin
    assert_same(real, simulated)

    assert main(["export", str(study.folder / "south"), "--int8"]) == 0
    assert f"{real['clients'][1]['test_accuracy']:.2%} in float" in capsys.readouterr().out
    assert fednas.load_model(study.folder / "south/export/client-south-int8").card.int8


@pytest.mark.parametrize("name", ["ditto-half-done", "backbones-half-done"])
def test_a_study_that_the_third_release_began_is_finished_with_its_sites_consent(
    study, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(copy_release(tmp_path / "release"))
    study.folder = shutil.move(f"studies/{name}", tmp_path / name)
    (study.folder / "coordinator").rename(study.folder / "run")
    (tmp_path / "kits").rename(study.kits)
    study.scans = tmp_path / "release/scans"
    own = ["pretrained=weights"] if "backbones" in name else []
    serve = study.serve(*COMMANDS["studies"][name].split(), *QUIET)
    assert "--allow-plain" in study.join("north", *own).ends(1)
    own += ["--allow-plain", "--keep-messages"]
    north, south = study.join("north", *own), study.join("south", *own)
    assert "after round 1" in serve.ends()
    south.ends()
    assert "can recover single images' features" in " ".join(north.ends().split())
    assert study.results["updates_left_out"] == 0
    card = fednas.load_model(study.folder / "north").card
    assert card.test_accuracy == study.results["clients"][0]["test_accuracy"]
    assert b"south" not in (study.folder / "north/model.json").read_bytes()


def test_ditto_gives_its_simulations_answer_whatever_is_killed(study):
    settings = (*DITTO, "rounds=5")
    north, serve = study.join("north"), study.serve(*settings)
    study.join("south", STOP_AT="mask 3 SIGKILL").ends(-signal.SIGKILL)
    (server,) = psutil.Process(serve.process.pid).children()
    server.kill()
    serve.says("nats-server has stopped")
    south = study.join("south", STOP_AT="unmask 4 SIGSTOP")
    south.suspends()
    serve.kill()
    os.kill(south.process.pid, signal.SIGCONT)
    assert not (study.folder / "run" / "results.json").exists()
    for command in (study.serve(*settings), north, south):
        command.ends()
    assert_same(study.results, study.simulated(*settings))

    images = sorted(study.scans.glob("north/*/*.png"))
    own, twin = (
        fednas.load_model(study.folder / "north"),
        fednas.load_model(study.folder / "simulated", "north"),
    )
    np.testing.assert_array_equal(own.probabilities(images), twin.probabilities(images))
    with pytest.raises(fednas.FedNASError, match="holds its own model"):
        fednas.load_model(study.folder / "run", "north")
    with (study.folder / "north" / "messages.csv").open() as file:
        sent = [row for row in csv.DictReader(file) if row["direction"] == "sent"]
    assert {row["kind"] for row in sent} == {
        "describe",
        "train",
        "score",
        *("mask", "unmask"),
        "check",
        "adopt",
        "farewell",
    }
    assert {int(row["round"]) for row in sent if row["kind"] == "train"} == set(range(1, 6))

    # A second study with the same settings does not take over the first one's folder.
    weights = study.folder / "north" / "model.safetensors"
    before = weights.read_bytes()
    study.serve(*settings, out="second")
    assert "belongs to another study" in study.join("north").ends(1)
    assert weights.read_bytes() == before


def test_a_site_keeps_its_errors_and_its_rules_to_itself(study, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\nfrom fednas.learners.supervised import Learner\n"
        "pathlib.Path(os.environ['MARK']).touch()\nclass Mine(Learner):\n    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MARK", str(tmp_path / "imported"))
    study.enrol("east")
    serve = study.serve(
        *SMALL, "baseline=fedavg", "model=resnet8", "rounds=1", "baseline._target_=mine.Mine"
    )
    mark = tmp_path / "imported-at-north"
    assert "add --trust" in study.join("north", MARK=str(mark)).ends(1)
    assert not mark.exists()
    serve.says("'north' refuses a task")

    study.scans = write_scans(tmp_path / "own", {"north": "ab", "south": "ab"}, images=30)
    (damaged := study.scans / "south" / "a" / "patient-smith.png").write_bytes(b"no image")
    assert "patient-smith" in study.join("south", "--trust").ends(1)
    serve.says("'south' cannot read its data")
    damaged.unlink()
    study.join("east", "--trust").ends(1)  # which has no images at all
    serve.says("'east' cannot read its data")

    # With 30 images, each has too few for a validation score, and takes part all the same.
    with proxy_to(study.port) as (address, requests):
        north = study.join("north", "--trust", https_proxy=f"http://{address}", no_proxy="")
        south = study.join("south", "--trust")
        for command in north, south:
            command.says("sent     describe")
        study.enrol("--remove", "east")  # for which the study has waited until now
        for command in north, south:
            command.ends()
    assert requests[-1].startswith(b"CONNECT 127.0.0.1:%d " % study.port)
    assert "smith" not in serve.ends()
    assert [client["id"] for client in study.results["clients"]] == ["north", "south"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "KITS", "dataset.root=scans"], "no use for dataset.root"),
        (["serve", "KITS", "executor=dask"], "no use for executor"),
        (["serve", "KITS", "dataset=cifar10"], "A study's clients are its sites"),
        (["serve", "KITS/north"], "Give the folder that `fednas enrol` wrote"),
        (["join", "KITS", "out=OUT"], "wrote for this site"),
        (["join", "KITS/north", "lr=1", "out=OUT"], "The coordinator decides lr"),
        (["join", "KITS/north"], "Name a folder"),
        (["join", "KITS/north", "out=OUT", "--wait", "0"], "Nobody answers at 127.0.0.1"),
    ],
)
def test_a_command_that_cannot_work_says_why(study, capsys, arguments, message):
    places = {"KITS": str(study.kits), "OUT": str(study.folder / "out")}
    for word, place in places.items():
        arguments = [each.replace(word, place) for each in arguments]
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["join", "KIT", "out=OUT", "--min-images", "-3"],
        ["join", "KIT", "out=OUT", "--wait", "nan"],
        ["serve", "KITS", "--deadline", "nan"],
    ],
)
def test_an_option_with_a_senseless_number_is_refused_by_name(capsys, arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    assert f"{arguments[-2]} takes a number" in capsys.readouterr().err


def test_a_missing_server_is_named_with_its_install(study, capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert main(["serve", str(study.kits)]) == 1
    assert "apt install nats-server" in capsys.readouterr().err
    assert json.loads((study.kits / "enrolment.json").read_bytes())["listen"].startswith(
        "127.0.0.1:"
    )
