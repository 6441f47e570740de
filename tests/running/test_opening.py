"""A run is never silent."""

import re
import threading
from types import SimpleNamespace

import pytest
from fednas.federation.worker import Worker

from fednas import heartbeat
from fednas.console import console
from fednas.data.files import image_files
from fednas.federation.executors import resources
from fednas.running import estimate, opening, preview
from tests import support
from tests.data.samples import write_images
from tests.runs import FEDAVG, SMALL_SEARCH, Crash, tasks_performed


def test_a_run_says_what_it_is_before_its_first_task(run, capsys):
    with tasks_performed(crash_at=0), pytest.raises(Crash):
        run("partition=iid", "partition.clients=12", "clients_per_round=5", "retrain.rounds=7")
    device, *lines, folder = capsys.readouterr().out.splitlines()
    assert device.startswith("Device   cpu (")
    assert lines == [
        "Data     digits: 120 images of 8×8 px (84 training, 12 validation, 24 test)",
        "Classes  10: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
        "Clients  12: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, and 2 more",
        "Model    supernet (C=4 L=1), then derived (C=4 L=1); baseline=fednas, mode=global",
        "Rounds   2 to search (1 local epoch), then 7 to retrain (1 local epoch); "
        "5 of the clients in each",
    ]
    assert re.fullmatch(r"Folder   .*run", folder)


@pytest.fixture
def own_images(tmp_path):
    names = [f"\x1b[2J[red]site/{label}/{n}.png" for label in ("a", "b" * 99) for n in range(6)]
    root = write_images(tmp_path / "images", *names)
    own = "dataset=folder", f"dataset.root={root}", "dataset.image_size=8", "partition.clients=1"
    return *own, "baseline=fedavg", "model=cnn", "eval_every=1"


def test_names_stay_text(run, own_images, capsys):
    run(*own_images, "dry_run=true")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert printed.count(r"\x1b[2J[red]site") == 2
    assert f"2: a, {'b' * 30}…\n" in printed


def test_a_large_run_is_timed_first_and_a_resumed_one_counts_what_is_left(run, monkeypatch, capsys):
    monkeypatch.setattr(preview, "WORTH_TIMING", 0)
    monkeypatch.setattr(estimate.Pace, "of", lambda *_: estimate.Pace(0, 0))
    monkeypatch.setattr(estimate._Trial, "training", lambda _: 3600)
    longer = *SMALL_SEARCH, "retrain.rounds=2"
    with tasks_performed(crash_at=2 + 3), pytest.raises(Crash):  # the trials warm up, then a round
        run(*longer)
    assert re.search(r"Time +about 4:00:00 on cpu.*\n +For a first look", capsys.readouterr().out)
    run(*longer)
    printed = capsys.readouterr().out
    assert re.findall(r"Time +about (\S+)", printed) == ["3:00:00"]
    assert "first look" not in printed


def test_a_small_run_tells_its_time_once_from_its_own_pace(run, capsys):
    run(*FEDAVG, "rounds=4")
    assert len(re.findall(r"round 2/4.*\nTime +about", printed := capsys.readouterr().out)) == 1
    assert printed.count("Time") == 1


def test_hours_name_the_datasets_quick_preset(capsys):
    opening.show_time(support.settings("dataset=gld23k"), 86_400, "")
    assert "fednas experiment=gld23k_quick" in capsys.readouterr().out


def test_a_pipe_hears_of_work_that_is_stuck_in_one_step(run, own_images, monkeypatch):
    """Each step goes on only once a line has told of it."""
    lines, told = [], threading.Condition()

    def tell(line="", **_):
        with told:
            lines.append(str(line))
            told.notify_all()

    def held(step, words):
        def waiting(*arguments):
            wanted = words(*arguments)
            with told:
                assert told.wait_for(lambda: any(wanted in line for line in lines), 60), wanted
            return step(*arguments)

        return waiting

    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(console, "print", tell)
    decoding = held(image_files.decode, lambda *_: "Decoding images: 0 of 12")
    monkeypatch.setattr(image_files, "decode", decoding)
    phases = {"Train": "round 0/2", "Score": "scoring: 0 done"}
    working = held(Worker.perform, lambda _, task: phases[type(task).__name__])
    monkeypatch.setattr(Worker, "perform", working)
    assert run(*own_images).results["status"] == "finished"
    assert not heartbeat._activities


def test_a_terminal_gets_no_such_lines(monkeypatch):
    monkeypatch.setattr(heartbeat, "console", SimpleNamespace(is_terminal=True))
    before = set(threading.enumerate())
    with heartbeat.activity(pytest.fail):
        assert set(threading.enumerate()) <= before


def test_a_run_that_seems_too_large_is_warned_and_may_still_try(run, monkeypatch, warnings):
    monkeypatch.setattr(preview, "WORTH_TIMING", 0)
    monkeypatch.setattr(resources, "free_memory", lambda: 1)
    assert run(*FEDAVG).results["status"] == "finished"
    assert "will not fit" in warnings[0]
