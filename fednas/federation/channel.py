"""The coordinator's only way to reach sites. It counts the traffic, and checks every answer.

A site is a client, or a piece of the dataset's own test set. It is sent a task (JSON) with a
payload (safetensors), and answers in the same form. A site that never answers is "absent", and one
whose answer fails a check is "left out".
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import SafetensorError

from fednas.errors import FedNASError
from fednas.federation.roster import Roster
from fednas.secure.answerers import AnswererLog
from fednas.site.messages import NOTHING, Arrays, Message, Task, unpacked

# The size limit on an answer's JSON has two parts.
HEADER_BYTES = 2**18  # for what learners log and describe
BYTES_PER_CELL = 48  # for each cell of the confusion matrices that the site's images can fill
MALFORMED = ValueError, KeyError, TypeError, SafetensorError, FedNASError

log = logging.getLogger(__name__)


class Envelope(NamedTuple):
    """A serialized task on its way to one site."""

    site: int
    message: Message
    max_bytes: int  # the size limit of the answer


# Delivers envelopes, and yields the answers in the same order, with None for one that never came.
# It takes envelopes only as it needs them.
Execute = Callable[[Iterable[Envelope]], Iterator[Message | None]]


class Request(NamedTuple):
    """A task for one site, with the function that reads its answer.

    Attributes:
        task: What to do, and at which site.
        payload: The arrays that go with the task, as safetensors.
        read: Turns the parsed answer and its arrays into a result. It raises ValueError, with the
            reason, to have the answer left out.
        max_bytes: The size limit of the answer's arrays.
    """

    task: Task
    payload: bytes = NOTHING
    read: Callable[[Any, Arrays], Any] = lambda answer, _: answer
    max_bytes: int = 0

    @property
    def message(self) -> Message:
        """The task and its payload as the bytes that are sent."""
        return Message(self.task.model_dump_json().encode(), self.payload)


@dataclass
class Channel:
    """A connection to all sites for one round, with that round's traffic and failures.

    Stages that need a sum over sites pass it to `sums.add_up`.

    Attributes:
        execute: Delivers the tasks: to a simulation's workers, or to real sites.
        roster: What the coordinator knows of the sites.
        on_answer: Called with each task once it is answered or given up on.
        answerer_log: Remembers who was in each masked sum. None without secure aggregation.
        up: The bytes that clients have sent.
        down: The bytes that clients have been sent.
        macs: The multiply-accumulates that sites say they have computed.
    """

    execute: Execute
    roster: Roster
    on_answer: Callable[[Task], None] = lambda _: None
    answerer_log: AnswererLog | None = None
    up: int = 0
    down: int = 0
    macs: int = 0
    _failed: dict[str, bool] = field(default_factory=dict)  # by id: whether it answered at all

    @property
    def secure(self) -> bool:
        """Whether sums are masked by secure aggregation."""
        return self.answerer_log is not None

    @property
    def absent(self) -> list[str]:
        """The ids of the sites that did not answer."""
        return [site_id for site_id, answered in self._failed.items() if not answered]

    @property
    def left_out(self) -> list[str]:
        """The ids of the sites whose answers were rejected."""
        return [site_id for site_id, answered in self._failed.items() if answered]

    def renewed(self) -> "Channel":
        """Return a new channel to the same sites, with no traffic or failures counted yet."""
        return Channel(self.execute, self.roster, self.on_answer, self.answerer_log)

    def ask(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Send the requests, and yield what each one's `read` returns, in the same order.

        None is yielded for a site that is absent or left out.
        """
        waiting: deque[tuple[Request, int]] = deque()

        def envelopes() -> Iterator[Envelope]:
            for request in requests:
                envelope = self._envelope(request)
                waiting.append((request, envelope.max_bytes))
                yield envelope

        for message in self.execute(envelopes()):
            request, max_bytes = waiting.popleft()
            self.on_answer(request.task)
            yield self._read(request, message, max_bytes)

    def _envelope(self, request: Request) -> Envelope:
        """Serialize a request, count its bytes, and work out how large its answer may be."""
        member = self.roster.member(request.task.site)
        message = request.message
        if member.index < len(self.roster.clients):  # the dataset's own test set has no traffic
            self.down += message.nbytes
        classes = len(self.roster.classes)
        confusion_cells = min(int(member.counts.sum()), 2 * classes * (classes + 1))
        max_bytes = request.max_bytes + HEADER_BYTES + BYTES_PER_CELL * confusion_cells
        return Envelope(member.index, message, max_bytes)

    def _read(self, request: Request, message: Message | None, max_bytes: int) -> Any:
        """Check a site's answer and return `request.read`'s result, or note a failure and None.

        Args:
            request: What the site was asked.
            message: Its answer, or None if none came.
            max_bytes: The size limit of the whole answer.
        """
        task = request.task
        member = self.roster.member(task.site)
        if message is None:
            self._failed.setdefault(member.id, False)
            return None
        if member.index < len(self.roster.clients):
            self.up += message.nbytes
        try:
            if message.nbytes > max_bytes:
                raise ValueError("its answer is too large")
            answer = task.answer.model_validate_json(message.header)
            self.macs += answer.macs
            if not answer.finite:
                raise ValueError("its update is not finite")
            return request.read(answer, unpacked(message.payload))
        except MALFORMED as error:
            reason = str(error) if type(error) is ValueError else "its answer is malformed"
            log.warning("Round %d left out %r: %.200s.", task.round, member.id, reason.rstrip("."))
            self._failed[member.id] = True
            return None
