"""The coordinator's one way to reach sites. It counts what crosses, and believes no answer."""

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

# For an answer's JSON: a part for what learners log and describe, and a part for each image's cell.
HEADER_BYTES, BYTES_PER_CELL = 2**18, 48
MALFORMED = ValueError, KeyError, TypeError, SafetensorError, FedNASError

log = logging.getLogger(__name__)


class Envelope(NamedTuple):
    """A message on its way to one site."""

    site: int
    message: Message
    max_bytes: int  # of its answer


# Gives the answers in the order of the envelopes, and None for one that never came. It takes
# envelopes only as it needs them.
Execute = Callable[[Iterable[Envelope]], Iterator[Message | None]]


class Request(NamedTuple):
    """A task for one site, with the way to read its answer."""

    task: Task
    payload: bytes = NOTHING
    # Makes sense of the answer and its arrays, or raises ValueError with what is wrong.
    read: Callable[[Any, Arrays], Any] = lambda answer, _: answer
    max_bytes: int = 0  # of those arrays

    @property
    def message(self) -> Message:
        return Message(self.task.model_dump_json().encode(), self.payload)


@dataclass
class Channel:
    """Serves one round. Stages add up what sites send with `sums.add_up`."""

    execute: Execute
    roster: Roster
    on_answer: Callable[[Task], None] = lambda _: None
    answerer_log: AnswererLog | None = None  # under secure aggregation
    up: int = 0  # bytes
    down: int = 0
    macs: int = 0
    _failed: dict[str, bool] = field(default_factory=dict)  # by id: whether it answered at all

    @property
    def secure(self) -> bool:
        return self.answerer_log is not None

    @property
    def absent(self) -> list[str]:
        return [sender for sender, answered in self._failed.items() if not answered]

    @property
    def left_out(self) -> list[str]:
        return [sender for sender, answered in self._failed.items() if answered]

    def renewed(self) -> "Channel":
        """Give a channel to the same sites that has counted nothing yet."""
        return Channel(self.execute, self.roster, self.on_answer, self.answerer_log)

    def ask(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Yield what each request reads from its answer, or None if that is absent or left out."""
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
        member, message = self.roster.member(request.task.site), request.message
        if member.index < len(self.roster.clients):  # the dataset's own test set is no site
            self.down += message.nbytes
        classes = len(self.roster.classes)
        cells = min(int(member.counts.sum()), 2 * classes * (classes + 1))
        max_bytes = request.max_bytes + HEADER_BYTES + BYTES_PER_CELL * cells
        return Envelope(member.index, message, max_bytes)

    def _read(self, request: Request, message: Message | None, max_bytes: int) -> Any:
        task, member = request.task, self.roster.member(request.task.site)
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
            fault = str(error) if type(error) is ValueError else "its answer is malformed"
            log.warning("Round %d left out %r: %.200s.", task.round, member.id, fault.rstrip("."))
            self._failed[member.id] = True
            return None
