import errno
import json
import os
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from fednas.errors import Damaged, FedNASError
from fednas.federation.state import Selection, Snapshot, State
from fednas.store import checkpoint
from fednas.store.checkpoint import Checkpoints
from fednas.tensors import Tensors


def model(value):
    return Tensors.of({"weight": torch.full((2, 3), value + 0.5), "steps": torch.tensor(value)})


def advance(checkpoints, state, clients=(), select=False):
    round = state.round + 1
    changed = {each: f"{round}-{each:064}" for each in clients}
    latest = Snapshot(round, model(round), {**state.latest.personal, **changed})
    selected = Selection(latest, {"val_accuracy": round / 7}) if select else state.selected
    state = State(latest, selected, (*state.history, {"round": round, "loss": 1 / round}), round)
    checkpoints.save(state)
    return state


def train(checkpoints, rounds, state=None):
    """Client 0 trains in every round and client 1 in the first, which is the selected one."""
    state = state or State(Snapshot(0, model(0)))
    while state.round < rounds:
        first = state.round == 0
        state = advance(checkpoints, state, [0, 1] if first else [0], select=first)
    return state


def described(state):
    snapshots = state.latest, state.selected.snapshot
    models = [(each.round, each.shared.sha256(), each.personal) for each in snapshots]
    return models, state.selected.scores, state.history, state.seconds, state.diverged


def names(folder):
    return sorted(path.name.rsplit("-", 1)[0] for path in folder.glob("*.safetensors"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "search"


def test_an_empty_folder_has_no_state(folder):
    assert Checkpoints(folder).load() is None


def test_a_state_comes_back_whole(folder):
    state = train(Checkpoints(folder), 5)
    again = Checkpoints(folder)
    assert described(again.load()) == described(state)
    assert again.load().latest.shared["steps"].dtype == torch.int64


def test_only_the_last_two_rounds_and_the_selected_one_are_kept(folder):
    train(Checkpoints(folder), 5)
    assert names(folder) == ["shared-1", "shared-4", "shared-5"]
    assert len(list(folder.glob("*.json"))) == 2


def test_files_are_plain_safetensors_and_json(folder):
    train(Checkpoints(folder), 1)
    manifest = json.loads((folder / "round-000001.json").read_text())
    assert manifest["format"] == 4
    stored = safetensors.torch.load_file(folder / manifest["state"]["latest"]["shared"])
    assert stored["weight"].tolist() == [[1.5] * 3] * 2


@pytest.fixture
def written(monkeypatch):
    sizes, write = {}, checkpoint.write_bytes

    def counting(path, content):
        sizes[path.name] = len(content)
        write(path, content)

    monkeypatch.setattr(checkpoint, "write_bytes", counting)
    return sizes


def test_a_round_writes_only_the_models_that_changed(folder, written):
    train(Checkpoints(folder), 3)
    written.clear()
    resumed = Checkpoints(folder)
    advance(resumed, resumed.load(), clients=[2])
    stems = [name.rsplit("-", 1)[0] for name in written]
    assert stems == ["shared-4", "round"]


def test_what_a_round_writes_does_not_grow_with_the_history(folder, written, monkeypatch):
    monkeypatch.setattr(checkpoint, "ROWS_PER_PAGE", 10)
    train(Checkpoints(folder), 25)
    resumed = Checkpoints(folder)
    state = train(resumed, 61, resumed.load())
    assert written["round-000061.json"] < written["round-000010.json"]
    assert len(list(folder.glob("history-*"))) == 6
    assert described(Checkpoints(folder).load()) == described(state)


def test_the_final_state_may_change_the_last_row_of_a_full_page(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "ROWS_PER_PAGE", 2)
    checkpoints = Checkpoints(folder)
    state = train(checkpoints, 4)
    ended = replace(state, history=(*state.history[:-1], {"round": 4, "val_accuracy": 1.0}))
    checkpoints.save_final(ended)
    assert Checkpoints(folder).load_final().history == ended.history
    assert Checkpoints(folder).load().history == state.history


def flip_a_digit(content):
    place = max(content.rfind(b"3"), 0) if content.startswith(b"{") else len(content) - 1
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("pattern", ["round-000003.json", "shared-3-*"])
@pytest.mark.parametrize(
    "damage", [lambda whole: whole[: len(whole) // 2], lambda _: b"", flip_a_digit, None]
)
def test_a_damaged_round_gives_way_to_the_one_before(folder, warnings, pattern, damage):
    unbroken = train(Checkpoints(folder.with_name("unbroken")), 4)
    train(Checkpoints(folder), 3)
    (path,) = folder.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    resumed = Checkpoints(folder)
    state = resumed.load()
    assert state.round == 2
    assert path.name in " ".join(warnings) or (path.suffix == ".json" and not damage)
    train(resumed, 4, state)
    assert described(Checkpoints(folder).load()) == described(unbroken)


def test_with_no_whole_round_the_phase_starts_over_and_nothing_is_deleted(folder, warnings):
    train(Checkpoints(folder), 4)
    next(folder.glob("shared-1-*")).write_bytes(b"both rounds need this")
    before = names(folder)
    resumed = Checkpoints(folder)
    assert resumed.load() is None
    assert "starts over" in warnings[-1]
    state = train(resumed, 2)
    assert names(folder.parent / "damaged" / "search-1") == before
    assert described(Checkpoints(folder).load()) == described(state)


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder):
    train(Checkpoints(folder), 2)
    (folder / "round-000002.json").write_text('{"format": 5}')
    with pytest.raises(FedNASError, match=r"format 5.*Upgrade"):
        Checkpoints(folder).load()


@pytest.mark.parametrize("writes_that_fit", range(2))
def test_a_full_disk_leaves_the_last_checkpoint_whole(folder, monkeypatch, writes_that_fit):
    checkpoints = Checkpoints(folder)
    state = train(checkpoints, 2)
    room = iter(range(writes_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(FedNASError, match=r"No space left.*Free some space"):
        advance(checkpoints, state, clients=[0])
    assert described(Checkpoints(folder).load()) == described(state)
    assert not list(folder.glob("*.partial"))


def test_what_a_killed_round_left_behind_is_cleared_away(folder):
    checkpoints = Checkpoints(folder)
    state = train(checkpoints, 2)
    (folder / "shared-3-0123.safetensors").touch()
    (folder / "round-000003.json.partial").write_text("{")
    advance(Checkpoints(folder), state)
    assert not [*folder.glob("shared-3-0123*"), *folder.glob("*.partial")]


@pytest.mark.parametrize("lost", [{4}, {3, 4}])
def test_a_round_that_is_run_again_is_stored_as_it_came_out_then(folder, monkeypatch, lost):
    """With secure noise, it differs from the one whose personal tensors were lost."""

    def require(state):
        if state.round in lost:
            raise Damaged(folder)

    monkeypatch.setattr(checkpoint, "ROWS_PER_PAGE", 1)
    train(Checkpoints(folder), 4)
    resumed = Checkpoints(folder)
    state = resumed.load(require)
    assert (state and state.round) == (3 if lost == {4} else None)
    other = replace(train(resumed, 3, state), latest=Snapshot(4, model(99)))
    resumed.save(other := replace(other, history=(*other.history, {"round": 4})))
    assert described(Checkpoints(folder).load()) == described(other)
