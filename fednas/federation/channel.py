"""The coordinator's one way to reach sites. It counts what crosses, and believes no answer."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import SafetensorError

from fednas.errors import FedNASError
from fednas.federation.roster import Roster
from fednas.site.messages import NOTHING, Arrays, Message, Task, unpacked

# For an answer's JSON: a part for what learners log and describe, and a part for each image's cell.
HEADER_BYTES, BYTES_PER_CELL = 2**18, 48
MALFORMED = ValueError, KeyError, TypeError, SafetensorError, FedNASError

log = logging.getLogger(__name__)


class Envelope(NamedTuple):
    site: int
    message: Message
    most: int  # bytes that its answer may have


# Gives the answers in the order of the letters, and None for one that never came. It takes letters
# only as it needs them.
Execute = Callable[[Iterable[Envelope]], Iterator[Message | None]]


class Request(NamedTuple):
    task: Task
    payload: bytes = NOTHING
    # Makes sense of the answer and its arrays, or raises ValueError with what is wrong.
    read: Callable[[Any, Arrays], Any] = lambda answer, _: answer
    most: int = 0  # bytes that those arrays may have

    @property
    def message(self) -> Message:
        return Message(self.task.model_dump_json().encode(), self.payload)


@dataclass
class Channel:
    """For one round."""

    execute: Execute
    roster: Roster
    on_answer: Callable[[Task], None] = lambda _: None
    up: int = 0
    down: int = 0
    macs: int = 0
    _failed: dict[str, bool] = field(default_factory=dict)  # by id: whether it answered at all

    @property
    def absent(self) -> list[str]:
        return [sender for sender, answered in self._failed.items() if not answered]

    @property
    def left_out(self) -> list[str]:
        return [sender for sender, answered in self._failed.items() if answered]

    def ask(self, requests: Iterable[Request]) -> Iterator[Any]:
        """What each question reads from its answer, or None if that is absent or left out."""
        waiting: deque[tuple[Request, int]] = deque()

        def envelopes() -> Iterator[Envelope]:
            for request in requests:
                envelope = self._letter(request)
                waiting.append((request, envelope.most))
                yield envelope

        for message in self.execute(envelopes()):
            request, most = waiting.popleft()
            self.on_answer(request.task)
            yield self._read(request, message, most)

    def _letter(self, request: Request) -> Envelope:
        member, message = self.roster.member(request.task.site), request.message
        self.down += message.nbytes if member.train else 0  # a test set is no site
        classes = len(self.roster.classes)
        cells = min(int(member.counts.sum()), classes * (classes + 1))
        return Envelope(member.index, message, request.most + HEADER_BYTES + BYTES_PER_CELL * cells)

    def _read(self, request: Request, message: Message | None, most: int) -> Any:
        task, member = request.task, self.roster.member(request.task.site)
        if message is None:
            self._failed.setdefault(member.id, False)
            return None
        self.up += message.nbytes if member.train else 0
        try:
            if message.nbytes > most:
                raise ValueError("its answer is too large")
            answer = task.answer.model_validate_json(message.header)
            self.macs += answer.macs
            return request.read(answer, unpacked(message.payload))
        except MALFORMED as error:
            fault = str(error) if type(error) is ValueError else "its answer is malformed"
            log.warning("Round %d left out %r: %.200s.", task.round, member.id, fault.rstrip("."))
            self._failed[member.id] = True
            return None
