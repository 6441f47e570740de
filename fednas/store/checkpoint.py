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
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.numpy

from fednas.atomic import PARTIAL, write_bytes
from fednas.errors import Damaged
from fednas.federation.state import Row, Selection, Snapshot, State
from fednas.site.storage import simulated_folder
from fednas.store import migrate
from fednas.tensors import Tensors

KEPT_ROUNDS = 2
ROWS_PER_PAGE = 50
FINAL = "final.json"
TENSORS, PAGE = ".safetensors", ".rows"

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._networks = ""
        self._shared_files: dict[int, str] = {}  # by round
        self._pages: list[str] = []  # the files that hold the history's older rows
        self._named_by: dict[Path, set[str]] = {}  # the files that each manifest needs

    def save(self, state: State) -> None:
        self._write_manifest(self.folder / f"round-{state.round:06d}.json", state)
        # Later manifests are damaged ones that a resumed run has passed over.
        manifests = self._manifests()
        kept = [path for path in manifests if _round_of(path) <= state.round][:KEPT_ROUNDS]
        self._keep_only(kept)

    def save_final(self, state: State) -> None:
        """The concluded state, whose selection may be the last round."""
        self._write_manifest(self.folder / FINAL, state)

    def load(self, require: Callable[[State], None] = lambda _: None) -> State | None:
        """The newest whole checkpoint, or None. `require` may find one `Damaged` too."""
        manifests = self._manifests()
        for path in manifests:
            try:
                require(state := self._read_state(path))
                return state
            except Damaged as error:
                log.warning("Passing over round %d: %s is damaged.", _round_of(path), error.path)
        if manifests:
            # The next save would delete them, though a backup may yet make them whole.
            aside = self._move_to("damaged")
            log.warning("No round is whole, so this phase starts over. The rest is in %s.", aside)
        return None

    def claim(self, networks: str, doubt_unmarked: bool) -> bool:
        """Mark what is saved with those networks. Gives whether others' rounds were set aside.

        Once a search has been redone, rounds without a mark may be anyone's.
        """
        self._networks, marks = networks, set()
        for path in self._manifests() if networks else ():
            with suppress(Damaged):
                marks.add(self._read_body(path).get("networks", "" if doubt_unmarked else networks))
        if marks <= {networks}:
            return False
        log.warning(
            "The search was redone, so this phase starts over. Its earlier rounds are in %s.",
            self._move_to("replaced"),
        )
        return True

    def _move_to(self, name: str) -> Path:
        heap = self.folder.with_name(name)
        heap.mkdir(exist_ok=True)
        places = (heap / f"{self.folder.name}-{number}" for number in count(1))
        return self.folder.rename(next(place for place in places if not place.exists()))

    def load_round(self, round: int, site: tuple[int, Path] | None = None) -> Snapshot:
        """That round's models, from any manifest that names them. No other round's are read.

        A run that still holds that `site`'s personal tensors hands them over, into that folder.
        """
        damaged = self.folder / FINAL
        for path in (damaged, *self._manifests()):
            try:
                body = self._read_body(path, site and site[1], site and site[0])
                for entry in filter(None, (body["selected"], body["latest"])):
                    if entry["round"] == round:
                        return self._snapshot({k: v for k, v in entry.items() if k != "server"})
            except Damaged as error:
                damaged = error.path
        raise Damaged(damaged)

    def load_ended(self, has_ended: Callable[[State], object]) -> State | None:
        """The concluded state, if the stage has no more rounds to run and its files are whole."""
        if not (self.folder / FINAL).exists():
            return None
        try:
            state = self.load_final()
        except Damaged as error:
            log.warning("Passing over the end of a phase: %s is damaged.", error.path)
            return None
        return state if has_ended(state) else None

    def upgrade(self, run: Path) -> None:
        """Write the manifests in today's format, with personal tensors in that run's sites."""
        for path in (*self._manifests(), self.folder / FINAL):
            with suppress(Damaged):
                if (content := _manifest(self._read_body(path, run))) != path.read_bytes():
                    write_bytes(path, content)

    def load_final(self) -> State:
        return self._read_state(self.folder / FINAL)

    def rounds_run(self) -> int:
        return max(map(_round_of, self._manifests()), default=0)

    def _manifests(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("round-" + "[0-9]" * 6 + ".json"), reverse=True)

    def _tensors(self, name: str) -> Tensors:
        return Tensors.of_arrays(safetensors.numpy.load(self._verified(name)))

    def _write_tensors(self, stem: str, tensors: Tensors) -> str:
        return self._write_file(stem, TENSORS, safetensors.numpy.save(tensors.arrays()))

    def _write_file(self, stem: str, suffix: str, content: bytes) -> str:
        name = f"{stem}-{_checksum(content)}{suffix}"
        write_bytes(self.folder / name, content)
        return name

    def _verified(self, name: str) -> bytes:
        path = self.folder / Path(name).name
        content = path.read_bytes() if path.is_file() else b""
        if not path.stem.endswith(f"-{_checksum(content)}"):
            raise Damaged(path)
        return content

    def _write_manifest(self, path: Path, state: State) -> None:
        selected = state.selected
        body = {
            "latest": self._snapshot_entry(state.latest),
            "selected": selected and self._snapshot_entry(replace(selected.snapshot, server=None)),
            "scores": selected and selected.scores,
            **self._history_entry(state.history),
            "seconds": state.seconds,
            "diverged": state.diverged,
            **({"networks": self._networks} if self._networks else {}),
        }
        write_bytes(path, _manifest(body))
        self._named_by[path] = _files_of(body)

    def _snapshot_entry(self, snapshot: Snapshot) -> dict[str, Any]:
        round = snapshot.round
        if round not in self._shared_files:
            self._shared_files[round] = self._write_tensors(f"shared-{round}", snapshot.shared)
        personal = {str(client): name for client, name in sorted(snapshot.personal.items())}
        entry = {"round": round, "shared": self._shared_files[round], "personal": personal}
        if snapshot.server is None:
            return entry
        return entry | {"server": self._write_tensors(f"server-{round}", snapshot.server)}

    def _history_entry(self, history: tuple[Row, ...]) -> dict[str, Any]:
        """The last row stays in the manifest, as `conclude` may yet add its scores."""
        paged = max(0, len(history) - 1) // ROWS_PER_PAGE * ROWS_PER_PAGE
        for start in range(len(self._pages) * ROWS_PER_PAGE, paged, ROWS_PER_PAGE):
            content = json.dumps(history[start : start + ROWS_PER_PAGE]).encode()
            self._pages.append(self._write_file(f"history-{start + 1}", PAGE, content))
        return {"pages": self._pages[: paged // ROWS_PER_PAGE], "history": history[paged:]}

    def _read_body(self, path: Path, run: Path | None = None, only: int | None = None) -> Any:
        try:
            manifest = json.loads(path.read_bytes())
            is_released = migrate.is_released(manifest, path)
            if _checksum(json.dumps(manifest["state"]).encode()) != manifest["checksum"]:
                raise Damaged(path)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(path) from error

        def hand_over(client: int, round: int, name: str) -> str:
            with suppress(Damaged):
                if run and only in (None, client):
                    tensors = migrate.personal(self._tensors(name))
                    folder = simulated_folder(run, client)
                    return folder.put(self.folder.name, round, Tensors.of(tensors))
            return f"{round}-{0:064}"  # which no site has

        return migrate.manifest(manifest["state"], hand_over) if is_released else manifest["state"]

    def _read_state(self, path: Path) -> State:
        body = self._read_body(path)
        for name in _files_of(body):
            self._verified(name)
        selected = body["selected"] and Selection(self._snapshot(body["selected"]), body["scores"])
        self._pages = list(body["pages"])
        older = (row for page in self._pages for row in json.loads(self._verified(page)))
        history = (*older, *body["history"])
        latest = self._snapshot(body["latest"])
        return State(latest, selected, history, body["seconds"], body["diverged"])

    def _snapshot(self, entry: dict[str, Any]) -> Snapshot:
        self._shared_files[entry["round"]] = entry["shared"]
        personal = {int(client): name for client, name in entry["personal"].items()}
        server = self._tensors(entry["server"]) if "server" in entry else None
        return Snapshot(entry["round"], self._tensors(entry["shared"]), personal, server)

    def _keep_only(self, manifests: list[Path]) -> None:
        for path in {*self._manifests(), self.folder / FINAL} - set(manifests):
            path.unlink(missing_ok=True)
        self._named_by = {path: self._needed_by(path) for path in manifests}
        needed = set().union(*self._named_by.values())
        self._shared_files = {r: name for r, name in self._shared_files.items() if name in needed}
        self._pages = [name for name in self._pages if name in needed]
        for path in self.folder.iterdir():
            if path.suffix in (TENSORS, PAGE, PARTIAL) and path.name not in needed:
                path.unlink()

    def _needed_by(self, manifest: Path) -> set[str]:
        try:
            return self._named_by.get(manifest) or _files_of(self._read_body(manifest))
        except Damaged:
            return set()


def _manifest(body: dict[str, Any]) -> bytes:
    text = json.dumps(body)
    head = f'{{"format": {migrate.FORMAT}, "checksum": "{_checksum(text.encode())}", "state": '
    return f"{head}{text}}}".encode()


def _files_of(body: dict[str, Any]) -> set[str]:
    entries = filter(None, (body["latest"], body["selected"]))
    models = (entry["shared"] for entry in entries)
    server = [body["latest"]["server"]] if "server" in body["latest"] else []
    return {*models, *server, *body["pages"]}


def _round_of(manifest: Path) -> int:
    return int(manifest.stem.removeprefix("round-"))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
