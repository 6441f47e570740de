"""The checkpoints of one stage (phase) of a run: small JSON manifests that name immutable files.

A checkpoint holds a `State`: the models (a `Snapshot`) of the latest and of the selected round, and
a history with a row of metrics for each round. Its manifest is `round-N.json`, or `final.json` once
the stage has ended, and the "body" is the manifest's content without its format and checksum.

A manifest is written last, so it never names a file that is not there. Files are named by their
checksum, and older rows lie in "pages" of their own, so a round writes only what has changed.
Clients' personal tensors stay with their sites, and a manifest has only references to them.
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
from fednas.site.storage import SiteFolder, simulated_folder
from fednas.store import migrate
from fednas.store.files import UNREADABLE
from fednas.tensors import Tensors

KEPT_ROUNDS = 2
ROWS_PER_PAGE = 50
TENSORS_SUFFIX = ".safetensors"
PAGE_SUFFIX = ".rows"

SavedTensors = list[tuple[Tensors, str]]  # tensors in memory, each with the name of its file

log = logging.getLogger(__name__)


class Checkpoints:
    """Saves and loads one stage's checkpoints."""

    def __init__(self, folder: Path) -> None:
        """Use `folder`, which is RUN/checkpoint/STAGE. Nothing is read or written yet."""
        self.folder = folder
        self._final = folder / "final.json"
        self._networks = ""  # the checksum of the architectures, which `claim` sets
        self._saved: SavedTensors = []  # those of the state that was last read or written
        self._pages: list[str] = []  # the files that hold the history's older rows

    def save(self, state: State) -> None:
        """Save the state as its round's checkpoint, and delete what the newest two do not need."""
        self._write_state(self.folder / f"round-{state.round:06d}.json", state)
        # Manifests of later rounds are damaged ones, which a resumed run has skipped.
        kept = [path for path in self._manifests() if _round_of(path) <= state.round][:KEPT_ROUNDS]
        for path in {*self._manifests(), self._final} - set(kept):
            path.unlink(missing_ok=True)
        kept_text = b"".join(path.read_bytes() for path in kept)
        for path in self.folder.iterdir():
            is_data_file = path.suffix in (TENSORS_SUFFIX, PAGE_SUFFIX, PARTIAL)
            if is_data_file and path.name.encode() not in kept_text:
                path.unlink()

    def save_final(self, state: State) -> None:
        """Save the state in which the stage has ended, after its last round was scored too."""
        self._write_state(self._final, state)

    def load(self, require: Callable[[State], None] = lambda _: None) -> State | None:
        """Load the newest round's checkpoint that is not damaged, or return None if there is none.

        Args:
            require: A further check of each state, which raises `Damaged` to have it skipped.
        """
        for path in self._manifests():
            try:
                state = self._read_state(path)
                require(state)
                return state
            except Damaged as error:
                log.warning("Skipping round %d: %s is damaged.", _round_of(path), error.path)
        self._saved = []
        self._pages = []
        if self._manifests():  # which the next save would delete, though a backup may mend them
            aside = self._move_aside("damaged")
            log.warning(
                "Every checkpoint is damaged, so this phase starts over. They are now in %s.", aside
            )
        return None

    def load_final(self) -> State:
        """Load the state in which the stage ended. Raises `Damaged` if it is missing or broken."""
        return self._read_state(self._final)

    def load_round(self, round: int) -> Snapshot:
        """Load that round's models, from any manifest that has them as its latest or selected.

        No other round's files are read, nor the server optimizer's. Raises `Damaged` if it fails.
        """
        damaged = self._final
        for path in (self._final, *self._manifests()):
            try:
                body = self._read_body(path)
                for entry in (body["selected"], body["latest"]):
                    if entry and entry["round"] == round:
                        return self._read_snapshot(entry | {"server": None})
            except Damaged as error:
                damaged = error.path
        raise Damaged(damaged)

    def personal(self, client: int, reference: str) -> Tensors:
        """Load a simulated client's personal tensors, wherever their release has stored them.

        Args:
            client: The client's index.
            reference: The name that a snapshot has for those tensors.
        """
        if migrate.round_of_personal(reference):
            return Tensors.of(migrate.personal(self._read_tensors(reference)))
        return self._site_folder(client).get(self.folder.name, reference)

    def upgrade(self) -> None:
        """Move the personal tensors that an earlier release kept here to their sites' folders."""

        def move_to_site(client: int, round: int, file_name: str) -> str:
            with suppress(Damaged):
                tensors = self.personal(client, file_name)
                return self._site_folder(client).put(self.folder.name, round, tensors)
            return f"{round}-{0:064}"  # a reference that no site has, so the damage still shows

        for path in (*self._manifests(), self._final):
            with suppress(Damaged):
                body = self._read_body(path)
                upgraded = migrate.manifest(body, move_to_site)
                if upgraded != body:
                    _write_manifest(path, upgraded)

    def claim(self, networks: str, search_redone: bool) -> bool:
        """Reserve the folder for certain architectures, and move other ones' checkpoints aside.

        Args:
            networks: A checksum of the architectures, which later saves record. "" claims nothing.
            search_redone: Whether an earlier stage has just run rounds. If so, old checkpoints
                that record no checksum count as other architectures' too.

        Returns:
            Whether checkpoints were moved aside, so that the stage starts over.
        """
        self._networks = networks
        if not networks:
            return False
        assumed = None if search_redone else networks
        for path in self._manifests():
            with suppress(Damaged):
                if self._read_body(path).get("networks", assumed) != networks:
                    aside = self._move_aside("replaced")
                    log.warning("The search was redone, so this phase starts over. See %s.", aside)
                    return True
        return False

    def rounds_run(self) -> int:
        """Return the highest round that has a manifest, even a damaged one, or 0."""
        return max(map(_round_of, self._manifests()), default=0)

    def _manifests(self) -> list[Path]:
        """List the rounds' manifests, newest first. `final.json` is not among them."""
        return sorted(self.folder.glob("round-" + "[0-9]" * 6 + ".json"), reverse=True)

    def _site_folder(self, client: int) -> SiteFolder:
        """Return the folder of the simulated client with that index, in the same run."""
        return simulated_folder(self.folder.parents[1], client)

    def _move_aside(self, sibling_name: str) -> Path:
        """Move the stage's whole folder into a sibling folder of that name, and return its path."""
        sibling = self.folder.with_name(sibling_name)
        sibling.mkdir(exist_ok=True)
        targets = (sibling / f"{self.folder.name}-{number}" for number in count(1))
        return self.folder.rename(next(target for target in targets if not target.exists()))

    def _write_state(self, path: Path, state: State) -> None:
        """Write those files of a state that are not there yet, and then its manifest at `path`."""
        saved_before, self._saved = self._saved, []
        latest = self._write_snapshot(state.latest, saved_before)
        if state.latest.server is not None:
            stem = f"server-{state.round}"
            latest["server"] = self._write_tensors(stem, state.latest.server, saved_before)
        body: dict[str, Any] = {"latest": latest, "selected": None, "scores": None}
        if state.selected:
            body["selected"] = self._write_snapshot(state.selected.snapshot, saved_before)
            body["scores"] = state.selected.scores
        body |= self._write_history(state.history)
        body |= {"seconds": state.seconds, "diverged": state.diverged}
        if self._networks:
            body["networks"] = self._networks
        _write_manifest(path, body)

    def _write_snapshot(self, snapshot: Snapshot, saved_before: SavedTensors) -> dict[str, Any]:
        """Write a round's models, and return their entry for the manifest.

        Args:
            saved_before: The previous state's tensors, whose files are reused.
        """
        round = snapshot.round
        entry = {
            "round": round,
            "shared": self._write_tensors(f"shared-{round}", snapshot.shared, saved_before),
            "personal": dict(snapshot.personal),
        }
        if snapshot.solved is not None:
            entry["solved"] = self._write_tensors(f"solved-{round}", snapshot.solved, saved_before)
        return entry

    def _write_tensors(self, stem: str, tensors: Tensors, saved_before: SavedTensors) -> str:
        """Write tensors to a file whose name starts with `stem`, and return that file's name.

        If this very object is saved already, in this state or in `saved_before`, its file serves.
        """
        name = next((name for saved, name in self._saved + saved_before if saved is tensors), None)
        if name is None:
            name = self._write_file(stem, TENSORS_SUFFIX, safetensors.numpy.save(tensors.arrays()))
        self._saved.append((tensors, name))
        return name

    def _write_history(self, history: tuple[Row, ...]) -> dict[str, Any]:
        """Write the history's new full pages, and return the manifest's "pages" and "history".

        The latter has the rows that are on no page. The last row never is, as it may yet be scored.
        """
        paged_rows = max(0, len(history) - 1) // ROWS_PER_PAGE * ROWS_PER_PAGE
        for start in range(len(self._pages) * ROWS_PER_PAGE, paged_rows, ROWS_PER_PAGE):
            content = json.dumps(history[start : start + ROWS_PER_PAGE]).encode()
            self._pages.append(self._write_file(f"history-{start + 1}", PAGE_SUFFIX, content))
        return {"pages": self._pages, "history": history[paged_rows:]}

    def _write_file(self, stem: str, suffix: str, content: bytes) -> str:
        """Write `content` to STEM-CHECKSUM plus `suffix` in the folder, and return that name."""
        name = f"{stem}-{_checksum(content)}{suffix}"
        write_bytes(self.folder / name, content)
        return name

    def _read_state(self, path: Path) -> State:
        """Load the state that the manifest at `path` describes, or raise `Damaged`."""
        body = self._read_body(path)
        self._saved = []
        self._pages = body["pages"]
        latest = self._read_snapshot(body["latest"])
        selected = None
        if body["selected"]:
            selected = Selection(self._read_snapshot(body["selected"]), body["scores"])
        paged_rows = [row for page in self._pages for row in json.loads(self._read_file(page))]
        history = (*paged_rows, *body["history"])
        return State(latest, selected, history, body["seconds"], body["diverged"])

    def _read_body(self, path: Path) -> dict[str, Any]:
        """Return the body of the manifest at `path`. Raises `Damaged` if its checksum is wrong."""
        with suppress(FileNotFoundError, *UNREADABLE):
            manifest = json.loads(path.read_bytes())
            migrate.require_format(manifest["format"], migrate.RUN_FORMATS, path)
            if _checksum(json.dumps(manifest["state"]).encode()) == manifest["checksum"]:
                return manifest["state"]
        raise Damaged(path)

    def _read_snapshot(self, entry: dict[str, Any]) -> Snapshot:
        """Load a round's models from the files that a manifest's "latest" or "selected" names."""
        personal = {int(client): reference for client, reference in entry["personal"].items()}
        server = self._read_tensors(entry["server"]) if entry.get("server") else None
        shared = self._read_tensors(entry["shared"])
        self._saved.append((shared, entry["shared"]))
        solved = self._read_tensors(entry["solved"]) if "solved" in entry else None
        return Snapshot(entry["round"], shared, personal, server, solved)

    def _read_tensors(self, file_name: str) -> Tensors:
        """Load the tensors in that file of the folder, or raise `Damaged`."""
        return Tensors.of_arrays(safetensors.numpy.load(self._read_file(file_name)))

    def _read_file(self, file_name: str) -> bytes:
        """Read a file of the folder. Raises `Damaged` unless it has the checksum in its name."""
        path = self.folder / Path(file_name).name
        content = path.read_bytes() if path.is_file() else b""
        if not path.stem.endswith(f"-{_checksum(content)}"):
            raise Damaged(path)
        return content


def _write_manifest(path: Path, body: dict[str, Any]) -> None:
    """Write a manifest: the body, with the format's version and the body's checksum."""
    text = json.dumps(body)
    # Joined as text, so that the body is serialized only once.
    start = f'{{"format": {migrate.FORMAT}, "checksum": "{_checksum(text.encode())}", "state": '
    write_bytes(path, f"{start}{text}}}".encode())


def _round_of(manifest: Path) -> int:
    """Return the round's number in a manifest's file name."""
    return int(manifest.stem.removeprefix("round-"))


def _checksum(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the content's SHA-256."""
    return hashlib.sha256(content).hexdigest()[:16]
