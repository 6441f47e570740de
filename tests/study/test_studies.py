"""Whole studies: each command is a process, and the server is the real one."""

import csv
import json
import select
import socket
import socketserver
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

import fednas
from fednas.cli import main
from tests.backbones import ONE
from tests.runs import timeless
from tests.study.studies import DITTO, QUIET, SMALL, wait_until, write_scans

SEARCH = (*SMALL, "rounds=2", "model.channels=2", "model.cells=1", "batch_size=32")
SEARCH += ("search.candidates=[none,skip_connect,dil_conv_3x3]",)
SAME = ("state_sha256", "val_accuracy", "test_accuracy", "auroc", "classes", "clients", "sites")


def assert_same(real, simulated):
    assert timeless([real[key] for key in SAME]) == timeless([simulated[key] for key in SAME])


@pytest.mark.parametrize(
    "settings",
    [SEARCH, (*SEARCH, "mode=global", "retrain.rounds=2")],
    ids=["personalized", "global"],
)
def test_the_papers_search_gives_its_simulations_answer(study, settings):
    settings = {each.partition("=")[0]: each for each in settings}.values()
    commands = [study.join("north"), study.serve(*settings), study.join("south")]
    outputs = [each.ends() for each in commands]
    assert_same(study.results, simulated := study.simulated(*settings))
    assert study.results["bytes_up"] == simulated["bytes_up"]
    assert "model.cells=1" in outputs[0]
    assert "What leaves this site" in outputs[0]

    # The site's own model lies with it, and the coordinator has neither that nor a file's name.
    model = fednas.load_model(study.folder / "south")
    assert [name.lower() for name in model.classes] == ["benign", "cyst", "tumour"]
    assert not (study.folder / "run" / "sites").exists()
    stored = b"".join(x.read_bytes() for x in (study.folder / "run").rglob("*") if x.is_file())
    assert str(study.scans).encode() not in stored
    assert b".png" not in stored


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
    commands = [study.serve(*settings), study.join("north", weights), study.join("south", weights)]
    for command in commands:
        command.ends()
    real, simulated = study.results, study.simulated(*settings)
    for ours, theirs in zip(real["clients"], simulated["clients"], strict=True):
        assert 0 < ours.pop("megabytes") - theirs.pop("megabytes") < 0.002  # a card names each site
    assert_same(real, simulated)

    assert main(["export", str(study.folder / "south"), "--int8"]) == 0
    assert f"{real['clients'][1]['test_accuracy']:.2%} in float" in capsys.readouterr().out
    assert fednas.load_model(study.folder / "south/export/client-south-int8").card.int8


def test_ditto_gives_its_simulations_answer_whatever_is_killed(study):
    settings = (*DITTO, "rounds=14")
    north, south, serve = study.join("north"), study.join("south"), study.serve(*settings)
    wait_until(lambda: study.has_trained(2))
    south.kill()
    (server,) = psutil.Process(serve.process.pid).children()
    server.kill()
    serve.says("nats-server has stopped")
    south = study.join("south")
    wait_until(lambda: study.has_trained(6))
    serve.kill()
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
        "check",
        "adopt",
        "farewell",
    }
    assert {int(row["round"]) for row in sent if row["kind"] == "train"} == set(range(1, 15))


def test_a_deadline_lets_rounds_go_on_without_a_site_and_records_it(study):
    north, south = study.join("north"), study.join("south")
    serve = study.serve(*DITTO, "rounds=8", "--deadline", "5")
    wait_until(lambda: study.has_trained(1))
    south.kill()
    north.ends()
    serve.kill()
    with (study.folder / "run" / "metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["clients"], last["absent"], last["unscored"]) == ("1", '["south"]', '["south"]')
    assert study.results["status"] == "finished"


def test_a_site_that_is_removed_is_cut_off_and_not_waited_for(study):
    north, south, serve = study.join("north"), study.join("south"), study.serve(*DITTO, "rounds=20")
    wait_until(lambda: study.has_trained(1))
    study.enrol("--remove", "south")
    assert "no longer accepts this kit" in south.ends(1)
    serve.ends()
    north.ends()


def test_sites_that_disagree_are_told_before_any_training(study, tmp_path):
    study.scans = tmp_path / "raw"
    for site, brightest in {"north": 4000, "south": 60000}.items():
        for index in range(60):
            (folder := study.scans / site / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(index).integers(brightest, size=(8, 8), dtype=np.uint16)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    commands = [study.serve(*DITTO), study.join("north"), study.join("south")]
    for command in commands:
        assert "The intensity windows differ: 'north' has" in command.ends(1)
    assert not (study.folder / "run" / "checkpoint").exists()


def test_a_site_keeps_its_errors_and_its_rules_to_itself(study, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\nfrom fednas.learners.supervised import Learner\n"
        "pathlib.Path(os.environ['MARK']).touch()\nclass Mine(Learner):\n    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MARK", str(tmp_path / "imported"))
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
    south = study.join("south", "--trust", "--min-images", "3")
    assert "sums over only 3 of this site's images" in study.join("north", "--trust").ends(1)
    for command in (study.join("north", "--trust", "--min-images", "3"), south):
        command.ends()
    assert "smith" not in serve.ends()


def test_a_site_can_go_through_an_http_proxy(study):
    asked = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline().split()[:2])
            while self.rfile.readline().strip():
                pass
            with socket.socket() as server:
                if server.connect_ex(("127.0.0.1", study.port)):
                    return self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {server: self.connection, self.connection: server}
                while True:
                    for end in select.select(list(other), [], [])[0]:
                        if not (data := end.recv(2**16)):
                            return None
                        other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads, proxy.handle_error = True, lambda *_: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        through = {"https_proxy": f"http://127.0.0.1:{proxy.server_address[1]}", "no_proxy": ""}
        for command in [
            study.serve(*DITTO, "rounds=1"),
            study.join("north", **through),
            study.join("south"),
        ]:
            command.ends()
        proxy.shutdown()
    assert asked[-1] == [b"CONNECT", f"127.0.0.1:{study.port}".encode()]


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


def test_a_missing_server_is_named_with_its_install(study, capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert main(["serve", str(study.kits)]) == 1
    assert "apt install nats-server" in capsys.readouterr().err
    assert json.loads((study.kits / "enrolment.json").read_bytes())["listen"].startswith(
        "127.0.0.1:"
    )
