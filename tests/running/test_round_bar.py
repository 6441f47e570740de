import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from fednas.console import size
from fednas.running import round_bar


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 bytes"), (999_600, "1 MB"), (12_345_678, "12.3 MB"), (2e12, "2 TB")]
)
def test_sizes_read_well(count, text):
    assert size(count) == text


@pytest.mark.parametrize("terminal", [True, False])
def test_a_resumed_bar_takes_its_pace_from_the_rounds_it_has_seen(monkeypatch, terminal):
    screen, clock = io.StringIO(), [0]
    monkeypatch.setattr(
        round_bar, "console", Console(file=screen, force_terminal=terminal, width=99)
    )
    monkeypatch.setattr(round_bar, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with round_bar.RoundBar("search", done=4, rounds=10, clients_per_round=2).shown() as bar:
        assert list(bar.counting("ab")) == ["a", "b"]
        clock[0] = 20
        bar.round_ended({"round": 5, "val_accuracy": 0.5})
    assert "search" in screen.getvalue()
    assert "round 5/10  val accuracy 50.0%  0:01:40 left" in screen.getvalue()
    assert terminal or "\x1b" not in screen.getvalue()
