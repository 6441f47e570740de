"""A site's three steps in a masked sum. `federation/masked_sum.py` is the coordinator's side.

1. `prepare`: it carries out the task, stores its values, and answers without them.
2. `Mask`: it sends them as integers, under a mask of its own and one for each other site.
3. `Unmask`: once the answerers are named, it reveals what removes the masks from their total.

Steps 2 and 3 depend only on what step 1 stored, so a site that is killed sends the same again.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from safetensors import SafetensorError

from fednas.atomic import write_bytes
from fednas.errors import Damaged, Refusal
from fednas.options import CountOrZero, Options
from fednas.secure import masks
from fednas.secure.answerers import AnswererLog
from fednas.secure.keys import SEALED_BYTES, SECRET_BYTES, SiteKeys, derive
from fednas.site.addend import Addend
from fednas.site.messages import (
    Answer,
    Arrays,
    Message,
    Result,
    SumName,
    Task,
    Work,
    answer_message,
    packed,
    unpacked,
)
from fednas.site.storage import SiteFolder

if TYPE_CHECKING:
    from fednas.site.worker import Worker

NONCE_BYTES = 16
UNSENT = -1  # in place of a group: too few sites or images would share these elements
ANNOUNCED = ("nonce", "weights", "images", "exponents")  # the stored arrays that step 1 sends
PENDING = "pending"


class Group(Options):
    """The sites that hold certain elements of a sum. Their pairs' masks cover those elements."""

    sites: tuple[CountOrZero, ...]
    images: CountOrZero  # behind those elements, at those of the sites that count


def prepare(
    task: Work, message: Message, folder: SiteFolder, perform: Callable[[], Result]
) -> Message:
    """Carry out a task whose values go into a masked sum, unless they are stored already."""
    assert task.masked_as is not None
    path = _pending_file(folder, task, task.masked_as)
    digest = hashlib.sha256(message.header)
    digest.update(message.payload)
    stored = _reusable(path, digest.digest(), task, folder)
    if stored is None:
        answer, addend = perform()
        if not isinstance(addend, Addend):  # it has no values to add, and says why
            return answer_message(answer, {})
        stored = {
            "task": _as_array(digest.digest()),
            "answer": _as_array(answer_message(answer, {}).header),
            "secret": _as_array(secrets.token_bytes(SECRET_BYTES)),
            "nonce": _as_array(secrets.token_bytes(NONCE_BYTES)),
            "values": addend.tensors.flat.numpy(),
            "sizes": np.array(addend.tensors.layout.sizes, np.int64),
            "weights": addend.weights,
            "images": addend.images,
            "exponents": addend.exponents(),
        }
        for earlier in path.parent.glob("*"):
            if not earlier.name.startswith(f"{task.stage}.{task.round}."):
                earlier.unlink()
        write_bytes(path, packed(stored), private=True)

    named = np.zeros(len(SiteKeys.load(folder.path).public_keys), bool)
    named[list(AnswererLog(folder.path).get(task.stage, task.round, task.masked_as) or ())] = True
    announced = {name: stored[name] for name in ANNOUNCED}
    return Message(stored["answer"].tobytes(), packed(announced | {"named": named}))


class _Step(Task):
    """Its payload has the `nonces` of `sites`, so that no two sums ever share a mask."""

    name: SumName
    sites: tuple[CountOrZero, ...]  # that are ready
    groups: dict[CountOrZero, Group]  # by their numbers: those that this site is in

    def label(self, arrays: Arrays) -> bytes:
        about = repr((self.stage, self.round, self.name, self.sites)).encode()
        return hashlib.sha256(about + arrays["nonces"].tobytes()).digest()

    def require_hidden(self, worker: "Worker", answerers: Sequence[int]) -> None:
        min_images = worker.holdings.min_images_of(self.site)
        for group in self.groups.values():
            senders = set(group.sites) & set(answerers)
            if self.site not in senders or len(senders) < 2 or group.images < min_images:
                raise Refusal(
                    "The coordinator asked for a total over this site alone, or over fewer than "
                    f"{min_images} images. Tell its operator."
                )


class Mask(_Step):
    """Its payload also has the sum's `exponents`, and the group of each run of elements."""

    kind: Literal["mask"] = "mask"

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        folder, label = worker.holdings.folder(self.site), self.label(arrays)
        self.require_hidden(worker, self.sites)
        keys, stored = SiteKeys.load(folder.path), self._stored(folder)
        if not np.array_equal(arrays["nonces"][self.sites.index(self.site)], stored["nonce"]):
            return Answer(withheld=True), {}  # it has prepared other values since

        factors = stored["weights"] / masks.steps(arrays["exponents"], len(self.sites))
        in_steps = stored["values"] * np.repeat(factors, stored["sizes"])
        order, slices = by_group(arrays["run_groups"], arrays["run_lengths"])
        words = masks.to_words(in_steps[order], len(self.sites))
        for number, elements in slices.items():
            for other in self.groups[number].sites:
                if other != self.site:
                    seed = _pair_seed(keys, other, label, number)
                    masks.add_mask(words[elements], seed, masks.pair_sign(self.site, other))
        # This one hides an answer that comes after its pairs' seeds were revealed.
        self_seed = derive(stored["secret"].tobytes(), b"self", label)
        masks.add_mask(words, self_seed, 1)
        sealed = [keys.seal(self_seed, receiver, label) for receiver in self.sites]
        return Answer(), {"masked": words, "sealed_seeds": _as_rows(sealed, SEALED_BYTES)}

    def _stored(self, folder: SiteFolder) -> Arrays:
        path = _pending_file(folder, self, self.name)
        with suppress(OSError, SafetensorError):
            return unpacked(path.read_bytes())
        raise Damaged(path, "Start the coordinator again, which then repeats this round.")


class Unmask(_Step):
    """Its payload also has the `sealed_seeds` that the answerers sent for this site."""

    kind: Literal["unmask"] = "unmask"
    answerers: tuple[CountOrZero, ...]

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        folder, label = worker.holdings.folder(self.site), self.label(arrays)
        self.require_hidden(worker, self.answerers)
        keys, log = SiteKeys.load(folder.path), AnswererLog(folder.path)
        # This also keeps it from revealing both kinds of seed about one site.
        named = log.get(self.stage, self.round, self.name)
        if len(set(self.answerers)) < 2 or named not in (None, frozenset(self.answerers)):
            raise Refusal(
                "The coordinator asked to unmask a sum over one site, or over other sites than "
                "before, which would show a single site's values. Tell its operator."
            )
        log.put(self.stage, self.round, self.name, self.answerers)

        self_seeds = []
        for sender, sealed in zip(self.answerers, arrays["sealed_seeds"], strict=True):
            try:
                self_seeds.append(keys.unseal(sealed.tobytes(), sender, label))
            except ValueError:  # another site's fault, which must not end this one
                return Answer(withheld=True), {}
        pairs = absent_pairs(self.groups, self.answerers)
        pair_seeds = [_pair_seed(keys, absent, label, number) for number, absent in pairs]
        return Answer(), {
            "self_seeds": _as_rows(self_seeds, SECRET_BYTES),
            "pair_seeds": _as_rows(pair_seeds, SECRET_BYTES),
        }


def absent_pairs(groups: Mapping[int, Group], answerers: Sequence[int]) -> list[tuple[int, int]]:
    """List each group's number with each of its sites that did not answer."""
    return [
        (number, site)
        for number in sorted(groups)
        for site in groups[number].sites
        if site not in answerers
    ]


def by_group(
    run_groups: np.ndarray, run_lengths: np.ndarray
) -> tuple[np.ndarray | slice, dict[int, slice]]:
    """Sort a vector's elements by their group, leaving out those that are `UNSENT`.

    Returns:
        The index that sorts them, and where each group lies in the result.
    """
    slices, start = {}, 0
    for number in np.unique(run_groups[run_groups != UNSENT]).tolist():
        length = int(run_lengths[run_groups == number].sum())
        slices[number] = slice(start, start + length)
        start += length
    if len(run_groups) == 1:
        return slice(start), slices
    order = np.argsort(np.repeat(run_groups, run_lengths), kind="stable")
    return order[len(order) - start :], slices


def _pair_seed(keys: SiteKeys, other_site: int, label: bytes, group: int) -> bytes:
    return derive(keys.pair_secret(other_site), b"mask", label, group)


def _pending_file(folder: SiteFolder, task: Task, name: str) -> Path:
    return folder.path / PENDING / f"{task.stage}.{task.round}.{name}.safetensors"


def _reusable(path: Path, digest: bytes, task: Work, folder: SiteFolder) -> Arrays | None:
    """A GPU would give other values for the same task, and two totals would show the difference."""
    with suppress(OSError, SafetensorError):
        stored = unpacked(path.read_bytes())
        if stored["task"].tobytes() == digest:
            kept = task.answer.model_validate_json(stored["answer"].tobytes()).personal
            if kept is None or folder.has(task.stage, kept):
                return stored
    return None


def _as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _as_rows(contents: Sequence[bytes], width: int) -> np.ndarray:
    return _as_array(b"".join(contents)).reshape(-1, width)
