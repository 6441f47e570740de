"""A run is never silent."""

import io
import threading
from types import SimpleNamespace

import pytest
from rich.console import Console

from fednas import heartbeat
from fednas.console import console, size
from fednas.data.files import image_files
from fednas.running import round_bar
from fednas.site.worker import Worker
from tests.data.samples import write_images
from tests.methods import LINEAR


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 bytes"), (999_600, "1 MB"), (12_345_678, "12.3 MB"), (2e12, "2 TB")]
)
def test_sizes_read_well(count, text):
    assert size(count) == text


@pytest.mark.parametrize("terminal", [True, False])
def test_a_resumed_bar_takes_its_pace_from_the_rounds_it_has_seen(monkeypatch, terminal):
    screen, clock = io.StringIO(), [0]
    shown = Console(file=screen, force_terminal=terminal, width=99, get_time=lambda: clock[0])
    monkeypatch.setattr(round_bar, "console", shown)
    bar = round_bar.RoundBar(SimpleNamespace(name="search", rounds=10, eval_every=2), rounds_done=3)
    with bar.shown():
        clock[0] = 500  # with the warm-up
        bar.round_ended({"round": 4, "val_accuracy": 0.5})
        clock[0] = 560
        bar.round_ended({"round": 5})
        clock[0] = 600
        bar.round_ended({"round": 6, "val_accuracy": 0.75})
    assert "search   round 6/10  val accuracy 75.0%  0:03:20 left" in screen.getvalue()
    assert terminal or "\x1b" not in screen.getvalue()


def test_a_pipe_hears_of_work_that_is_stuck_in_one_step(run, tmp_path, monkeypatch):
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
    phases = {"train": "round 0/2", "score": "tasks: 1 done"}
    monkeypatch.setattr(Worker, "answer", held(Worker.answer, lambda _, x, __: phases[x.kind]))
    root = write_images(tmp_path / "images", *(f"{c}/{n}.png" for c in "ab" for n in range(6)))
    own = "dataset=folder", f"dataset.root={root}", "dataset.image_size=8", "partition.clients=1"
    assert run(*LINEAR, *own, "eval_every=1").results["status"] == "finished"
    assert not heartbeat._activities


def test_a_terminal_gets_no_such_lines(monkeypatch):
    monkeypatch.setattr(heartbeat, "console", SimpleNamespace(is_terminal=True))
    before = set(threading.enumerate())
    with heartbeat.activity(pytest.fail):
        assert set(threading.enumerate()) <= before


def test_the_heartbeat_ends_with_its_activity():
    before = set(threading.enumerate())
    with heartbeat.activity(lambda: "Working"):
        (beat,) = set(threading.enumerate()) - before
    assert not beat.is_alive()
