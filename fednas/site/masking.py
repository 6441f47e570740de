"""A site's three steps in a masked sum. `federation/masked_sum.py` is the coordinator's side.

1. `prepare`: the site carries out the task, stores its values, and answers without them.
2. `Mask`: it sends them as integers, under a mask of its own and one for each other site.
3. `Unmask`: the coordinator names the answerers, which are the sites whose step 2 arrived. The
   site reveals the seeds that remove the masks from their total.

Steps 2 and 3 depend only on what step 1 stored, so a site that is killed sends the same again.
Sites are known by their numbers. Not every site has every element of a sum, so the elements fall
into groups, each held by one set of sites. A run is a stretch of elements in the same group.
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
    REFUSAL_ADVICE,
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
PENDING = "pending"  # the folder in which a site stores its values between the steps


class Group(Options):
    """The sites that hold certain elements of a sum. Only their pairs' masks cover those."""

    sites: tuple[CountOrZero, ...]
    images: CountOrZero  # that those elements describe, at the sites that are in the total


def prepare(
    task: Work, message: Message, folder: SiteFolder, perform: Callable[[], Result]
) -> Message:
    """Take step 1: carry out a task and store its values, unless they are stored already.

    Args:
        task: The task, whose values go into a masked sum.
        message: The same task as it was sent, by whose hash a repetition is recognised.
        folder: The site's folder.
        perform: Carries the task out.

    Returns:
        The answer. It has a nonce, each tensor's weight, images and scale, and the sum's answerers
        if it was unmasked before. It has none of the values.
    """
    assert task.masked_as is not None
    path = _pending_file(folder, task, task.masked_as)
    digest = hashlib.sha256(message.header)
    digest.update(message.payload)
    stored = _load_if_same_task(path, digest.digest(), task, folder)
    if stored is None:
        answer, addend = perform()
        if not isinstance(addend, Addend):  # it has no values to add, and says why
            return answer_message(answer, {})
        stored = _arrays_to_store(digest.digest(), answer, addend)
        for earlier in path.parent.glob("*"):
            if not earlier.name.startswith(f"{task.stage}.{task.round}."):
                earlier.unlink()
        write_bytes(path, packed(stored), private=True)

    earlier_answerers = AnswererLog(folder.path).get(task.stage, task.round, task.masked_as)
    was_answerer = np.zeros(len(SiteKeys.load(folder.path).public_keys), bool)
    was_answerer[list(earlier_answerers or ())] = True
    announced = {name: stored[name] for name in ANNOUNCED}
    return Message(stored["answer"].tobytes(), packed(announced | {"named": was_answerer}))


def _arrays_to_store(task_digest: bytes, answer: Answer, addend: Addend) -> Arrays:
    """Collect what steps 2 and 3 need, with a fresh secret and nonce.

    Args:
        task_digest: The hash of the task's message.
        answer: The header of the task's answer.
        addend: The site's contribution to the sum.
    """
    return {
        "task": _as_array(task_digest),
        "answer": _as_array(answer_message(answer, {}).header),
        "secret": _as_array(secrets.token_bytes(SECRET_BYTES)),
        "nonce": _as_array(secrets.token_bytes(NONCE_BYTES)),
        "values": addend.tensors.flat.numpy(),
        "sizes": np.array(addend.tensors.layout.sizes, np.int64),
        "weights": addend.weights,
        "images": addend.images,
        "exponents": addend.exponents(),
    }


class _MaskingStep(Task):
    """What steps 2 and 3 share. The payload has the `nonces` of all `sites`, one row each."""

    name: SumName
    sites: tuple[CountOrZero, ...]  # the sites that have finished step 1
    groups: dict[CountOrZero, Group]  # the groups that this site is in, by their numbers

    def label(self, arrays: Arrays) -> bytes:
        """Hash the sum's identity and the payload's nonces, so that no two sums share a mask."""
        identity = repr((self.stage, self.round, self.name, self.sites)).encode()
        return hashlib.sha256(identity + arrays["nonces"].tobytes()).digest()

    def require_hidden(self, worker: "Worker", answerers: Sequence[int]) -> None:
        """Refuse unless each of this site's groups has two senders or more, and enough images.

        Args:
            worker: Knows the fewest images that this site lets a total cover.
            answerers: The sites whose values would be in the total.
        """
        min_images = worker.holdings.min_images_of(self.site)
        for group in self.groups.values():
            senders = set(group.sites) & set(answerers)
            if self.site not in senders or len(senders) < 2 or group.images < min_images:
                raise Refusal(
                    "The coordinator asked for a total over this site alone, or over fewer than "
                    f"{min_images} images. {REFUSAL_ADVICE}"
                )


class Mask(_MaskingStep):
    """Step 2: a task that asks for the site's stored values, as masked integers.

    Its payload also has the sum's `exponents`, which set each tensor's scale, and the `run_groups`
    and `run_lengths` of this site's elements.
    """

    kind: Literal["mask"] = "mask"

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Scale, round and mask the stored values, as the payload in `arrays` says.

        The answer has the masked integers, and the seed of the site's own mask, which is encrypted
        for each site.
        """
        folder = worker.holdings.folder(self.site)
        label = self.label(arrays)
        self.require_hidden(worker, self.sites)
        keys = SiteKeys.load(folder.path)
        stored = self._load_stored(folder)
        if not np.array_equal(arrays["nonces"][self.sites.index(self.site)], stored["nonce"]):
            return Answer(withheld=True), {}  # it has prepared other values since

        factors = stored["weights"] / masks.step_sizes(arrays["exponents"], len(self.sites))
        in_steps = stored["values"] * np.repeat(factors, stored["sizes"])
        order, slices = sort_by_group(arrays["run_groups"], arrays["run_lengths"])
        words = masks.to_words(in_steps[order], len(self.sites))
        for number, elements in slices.items():
            for other in self.groups[number].sites:
                if other != self.site:
                    seed = _pair_seed(keys, other, label, number)
                    masks.add_mask(words[elements], seed, masks.pair_sign(self.site, other))
        # The site's own mask hides an answer that comes after its pairs' seeds were revealed.
        self_seed = derive(stored["secret"].tobytes(), b"self", label)
        masks.add_mask(words, self_seed, 1)
        sealed = [keys.seal(self_seed, receiver, label) for receiver in self.sites]
        return Answer(), {"masked": words, "sealed_seeds": _as_rows(sealed, SEALED_BYTES)}

    def _load_stored(self, folder: SiteFolder) -> Arrays:
        """Read the arrays that step 1 stored in the site's folder for this sum."""
        path = _pending_file(folder, self, self.name)
        with suppress(OSError, SafetensorError):
            return unpacked(path.read_bytes())
        raise Damaged(path, "Start the coordinator again, which then repeats this round.")


class Unmask(_MaskingStep):
    """Step 3: a task that asks for the seeds that remove the masks from the answerers' total.

    Its payload also has the `sealed_seeds` that the answerers encrypted for this site.
    """

    kind: Literal["unmask"] = "unmask"
    answerers: tuple[CountOrZero, ...]

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Record the answerers, and reveal the seeds of the masks that do not cancel.

        Those are each answerer's own mask, which is decrypted from the payload in `arrays`, and
        this site's masks with the sites that did not answer.
        """
        folder = worker.holdings.folder(self.site)
        label = self.label(arrays)
        self.require_hidden(worker, self.answerers)
        keys = SiteKeys.load(folder.path)
        log = AnswererLog(folder.path)
        # This also keeps it from revealing both kinds of seed about one site.
        earlier_answerers = log.get(self.stage, self.round, self.name)
        has_changed = earlier_answerers not in (None, frozenset(self.answerers))
        if len(set(self.answerers)) < 2 or has_changed:
            raise Refusal(
                "The coordinator asked to unmask a sum over one site, or over other sites than "
                f"before, which would show a single site's values. {REFUSAL_ADVICE}"
            )
        log.put(self.stage, self.round, self.name, self.answerers)

        self_seeds = []
        for sender, sealed in zip(self.answerers, arrays["sealed_seeds"], strict=True):
            try:
                self_seeds.append(keys.unseal(sealed.tobytes(), sender, label))
            except ValueError:  # another site's error, which must not end this one
                return Answer(withheld=True), {}
        pairs = absent_pairs(self.groups, self.answerers)
        pair_seeds = [_pair_seed(keys, absent, label, number) for number, absent in pairs]
        return Answer(), {
            "self_seeds": _as_rows(self_seeds, SECRET_BYTES),
            "pair_seeds": _as_rows(pair_seeds, SECRET_BYTES),
        }


def absent_pairs(groups: Mapping[int, Group], answerers: Sequence[int]) -> list[tuple[int, int]]:
    """List (group number, site) for each site of those groups that is not among the answerers."""
    pairs = []
    for number in sorted(groups):
        pairs += [(number, site) for site in groups[number].sites if site not in answerers]
    return pairs


def sort_by_group(
    run_groups: np.ndarray, run_lengths: np.ndarray
) -> tuple[np.ndarray | slice, dict[int, slice]]:
    """Work out how to sort a vector's elements by group, without those that are `UNSENT`.

    Args:
        run_groups: The group number of each run of elements, in the vector's order.
        run_lengths: The number of elements in each run.

    Returns:
        The index that sorts the vector, and each group's slice of the result, by its number.
    """
    slices = {}
    start = 0
    for number in np.unique(run_groups[run_groups != UNSENT]).tolist():
        length = int(run_lengths[run_groups == number].sum())
        slices[number] = slice(start, start + length)
        start += length
    if len(run_groups) == 1:
        return slice(start), slices
    order = np.argsort(np.repeat(run_groups, run_lengths), kind="stable")
    return order[len(order) - start :], slices  # UNSENT is negative, and so sorts first


def _pair_seed(keys: SiteKeys, other_site: int, label: bytes, group: int) -> bytes:
    """Derive the seed of the mask that this site shares with another, for one group of one sum.

    Args:
        keys: This site's keys.
        other_site: The other site's number.
        label: The hash that identifies the sum.
        group: The group's number.
    """
    return derive(keys.pair_secret(other_site), b"mask", label, group)


def _pending_file(folder: SiteFolder, task: Task, name: str) -> Path:
    """Return the file in a site's folder for its values of the named sum in the task's round."""
    return folder.path / PENDING / f"{task.stage}.{task.round}.{name}.safetensors"


def _load_if_same_task(
    path: Path, task_digest: bytes, task: Work, folder: SiteFolder
) -> Arrays | None:
    """Return the arrays that step 1 stored for this very task, or None if it has to run again.

    A GPU would give other values for the same task, and two totals would show the difference.

    Args:
        path: The file of stored arrays, which may be missing or damaged.
        task_digest: The hash of the task's message.
        task: The task.
        folder: The site's folder, which must still have the personal tensors of the stored answer.
    """
    with suppress(OSError, SafetensorError):
        stored = unpacked(path.read_bytes())
        if stored["task"].tobytes() == task_digest:
            personal = task.answer.model_validate_json(stored["answer"].tobytes()).personal
            if personal is None or folder.has(task.stage, personal):
                return stored
    return None


def _as_array(content: bytes) -> np.ndarray:
    """View bytes as an array of uint8, which safetensors can hold."""
    return np.frombuffer(content, np.uint8)


def _as_rows(contents: Sequence[bytes], width: int) -> np.ndarray:
    """Stack byte strings of `width` bytes each as the rows of a uint8 array."""
    return _as_array(b"".join(contents)).reshape(-1, width)
