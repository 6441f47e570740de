"""A stage's checkpoints: small JSON manifests that name immutable files.

A manifest is written last, so it never names a file that is not there. Files are named by their
checksum, so a round writes only the models that changed, and the newest rows of its history.
Personal tensors stay with their sites, and a manifest has only references to them.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.numpy

from fednas.atomic import PARTIAL, write_bytes
from fednas.errors import Damaged
from fednas.federation.state import Row, Selection, Snapshot, State
from fednas.site.storage import simulated_folder
from fednas.store import migrate
from fednas.store.files import UNREADABLE
from fednas.tensors import Tensors

KEPT_ROUNDS = 2
ROWS_PER_PAGE = 50
TENSORS, PAGE = ".safetensors", ".rows"

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self._final = folder, folder / "final.json"
        self._networks = ""
        self._files: list[tuple[Tensors, str]] = []  # those last read or written, with their names
        self._pages: list[str] = []  # the files that hold the history's older rows

    def save(self, state: State) -> None:
        self._write_state(self.folder / f"round-{state.round:06d}.json", state)
        # Later manifests are damaged ones that a resumed run has passed over.
        kept = [path for path in self._manifests() if _round_of(path) <= state.round][:KEPT_ROUNDS]
        for path in {*self._manifests(), self._final} - set(kept):
            path.unlink(missing_ok=True)
        named = b"".join(path.read_bytes() for path in kept)
        for path in self.folder.iterdir():
            if path.suffix in (TENSORS, PAGE, PARTIAL) and path.name.encode() not in named:
                path.unlink()

    def save_final(self, state: State) -> None:
        """The concluded state, whose selection may be the last round."""
        self._write_state(self._final, state)

    def load(self, require: Callable[[State], None] = lambda _: None) -> State | None:
        """The newest whole checkpoint, or None. `require` may find one `Damaged` too."""
        for path in self._manifests():
            try:
                require(state := self._read_state(path))
                return state
            except Damaged as error:
                log.warning("Passing over round %d: %s is damaged.", _round_of(path), error.path)
        self._files, self._pages = [], []
        if self._manifests():  # which the next save would delete, though a backup may mend them
            aside = self._move_to("damaged")
            log.warning("No round is whole, so this phase starts over. The rest is in %s.", aside)
        return None

    def load_final(self) -> State:
        return self._read_state(self._final)

    def load_round(self, round: int) -> Snapshot:
        """That round's models, from any manifest that names them. No other round's are read."""
        damaged = self._final
        for path in (self._final, *self._manifests()):
            try:
                body = self._read_body(path)
                for entry in (body["selected"], body["latest"]):
                    if entry and entry["round"] == round:
                        return self._snapshot(entry | {"server": None})
            except Damaged as error:
                damaged = error.path
        raise Damaged(damaged)

    def personal(self, client: int, reference: str) -> Tensors:
        """Of a simulated site, whichever release stored them."""
        if migrate.round_of_personal(reference):
            return Tensors.of(migrate.personal(self._tensors(reference)))
        return simulated_folder(self.folder.parents[1], client).get(self.folder.name, reference)

    def upgrade(self) -> None:
        """Move the personal tensors that an earlier release kept here to their sites."""

        def hand_over(client: int, round: int, name: str) -> str:
            site = simulated_folder(self.folder.parents[1], client)
            with suppress(Damaged):
                return site.put(self.folder.name, round, self.personal(client, name))
            return f"{round}-{0:064}"  # which no site has

        for path in (*self._manifests(), self._final):
            with suppress(Damaged):
                body = self._read_body(path)
                if (new := migrate.manifest(body, hand_over)) != body:
                    _write_manifest(path, new)

    def claim(self, networks: str, search_redone: bool) -> bool:
        """Mark what is saved with those networks. Gives whether others' rounds were set aside."""
        self._networks, unmarked = networks, "anyone's" if search_redone else networks
        for path in self._manifests() if networks else ():
            with suppress(Damaged):
                if self._read_body(path).get("networks", unmarked) != networks:
                    aside = self._move_to("replaced")
                    log.warning("The search was redone, so this phase starts over. See %s.", aside)
                    return True
        return False

    def rounds_run(self) -> int:
        return max(map(_round_of, self._manifests()), default=0)

    def _manifests(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("round-" + "[0-9]" * 6 + ".json"), reverse=True)

    def _move_to(self, name: str) -> Path:
        heap = self.folder.with_name(name)
        heap.mkdir(exist_ok=True)
        places = (heap / f"{self.folder.name}-{number}" for number in count(1))
        return self.folder.rename(next(place for place in places if not place.exists()))

    def _write_state(self, path: Path, state: State) -> None:
        earlier, self._files = self._files, []

        def file(stem: str, tensors: Tensors) -> str:
            name = next((name for each, name in self._files + earlier if each is tensors), None)
            name = name or self._write(stem, TENSORS, safetensors.numpy.save(tensors.arrays()))
            self._files.append((tensors, name))
            return name

        def entry(snapshot: Snapshot) -> dict[str, Any]:
            shared = file(f"shared-{snapshot.round}", snapshot.shared)
            fields = {
                "round": snapshot.round,
                "shared": shared,
                "personal": dict(snapshot.personal),
            }
            if snapshot.solved is not None:
                fields["solved"] = file(f"solved-{snapshot.round}", snapshot.solved)
            return fields

        latest, selected = entry(state.latest), state.selected
        if state.latest.server is not None:
            latest["server"] = file(f"server-{state.round}", state.latest.server)
        body = {
            "latest": latest,
            "selected": selected and entry(selected.snapshot),
            "scores": selected and selected.scores,
            **self._paged(state.history),
            "seconds": state.seconds,
            "diverged": state.diverged,
        }
        _write_manifest(path, body | ({"networks": self._networks} if self._networks else {}))

    def _paged(self, history: tuple[Row, ...]) -> dict[str, Any]:
        """The last row stays in the manifest, as it may yet get its scores."""
        paged = max(0, len(history) - 1) // ROWS_PER_PAGE * ROWS_PER_PAGE
        for start in range(len(self._pages) * ROWS_PER_PAGE, paged, ROWS_PER_PAGE):
            content = json.dumps(history[start : start + ROWS_PER_PAGE]).encode()
            self._pages.append(self._write(f"history-{start + 1}", PAGE, content))
        return {"pages": self._pages, "history": history[paged:]}

    def _write(self, stem: str, suffix: str, content: bytes) -> str:
        name = f"{stem}-{_checksum(content)}{suffix}"
        write_bytes(self.folder / name, content)
        return name

    def _read_state(self, path: Path) -> State:
        body = self._read_body(path)
        self._files, self._pages = [], body["pages"]
        latest = self._snapshot(body["latest"])
        selected = body["selected"] and Selection(self._snapshot(body["selected"]), body["scores"])
        older = [row for page in self._pages for row in json.loads(self._read(page))]
        history = (*older, *body["history"])
        return State(latest, selected, history, body["seconds"], body["diverged"])

    def _read_body(self, path: Path) -> dict[str, Any]:
        with suppress(FileNotFoundError, *UNREADABLE):
            migrate.is_released(manifest := json.loads(path.read_bytes()), path)
            if _checksum(json.dumps(manifest["state"]).encode()) == manifest["checksum"]:
                return manifest["state"]
        raise Damaged(path)

    def _snapshot(self, entry: dict[str, Any]) -> Snapshot:
        personal = {int(client): name for client, name in entry["personal"].items()}
        server = self._tensors(entry["server"]) if entry.get("server") else None
        self._files.append((shared := self._tensors(entry["shared"]), entry["shared"]))
        solved = self._tensors(entry["solved"]) if "solved" in entry else None
        return Snapshot(entry["round"], shared, personal, server, solved)

    def _tensors(self, name: str) -> Tensors:
        return Tensors.of_arrays(safetensors.numpy.load(self._read(name)))

    def _read(self, name: str) -> bytes:
        path = self.folder / Path(name).name
        content = path.read_bytes() if path.is_file() else b""
        if not path.stem.endswith(f"-{_checksum(content)}"):
            raise Damaged(path)
        return content


def _write_manifest(path: Path, body: dict[str, Any]) -> None:
    text = json.dumps(body)
    head = f'{{"format": {migrate.FORMAT}, "checksum": "{_checksum(text.encode())}", "state": '
    write_bytes(path, f"{head}{text}}}".encode())


def _round_of(manifest: Path) -> int:
    return int(manifest.stem.removeprefix("round-"))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
