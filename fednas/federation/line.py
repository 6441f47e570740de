"""The coordinator's one way to reach sites. It counts what crosses, and believes no answer."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import safetensors

from fednas.federation.roster import Roster
from fednas.site.messages import NOTHING, Arrays, Message, Task, unpacked

# For an answer's JSON: a part for what learners log and describe, and a part for each image's cell.
HEADER_BYTES, BYTES_PER_CELL = 2**18, 48

log = logging.getLogger(__name__)


class Letter(NamedTuple):
    site: int
    message: Message
    most: int  # bytes that its answer may have


# Gives the answers in the order of the letters, and None for one that never came. It takes letters
# only as it needs them.
Execute = Callable[[Iterable[Letter]], Iterator[Message | None]]


class Question(NamedTuple):
    task: Task
    payload: bytes = NOTHING
    # Makes sense of the answer and its arrays, or raises ValueError with what is wrong.
    read: Callable[[Any, Arrays], Any] = lambda answer, _: answer
    most: int = 0  # bytes that those arrays may have

    @property
    def message(self) -> Message:
        return Message(self.task.model_dump_json().encode(), self.payload)


@dataclass
class Line:
    """For one round."""

    execute: Execute
    roster: Roster
    on_answer: Callable[[Task], None] = lambda _: None
    up: int = 0
    down: int = 0
    macs: int = 0
    absent: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def ask(self, questions: Iterable[Question]) -> Iterator[Any]:
        """What each question reads from its answer, or None if that is absent or left out."""
        waiting: deque[Question] = deque()
        clients, classes = self.roster.clients, len(self.roster.classes)
        members = clients + self.roster.testers

        def letters() -> Iterator[Letter]:
            for question in questions:
                waiting.append(question)
                site, message = question.task.site, question.message
                self.down += message.nbytes * (site < len(clients))  # a test set is no site
                cells = min(int(members[site].counts.sum()), classes * (classes + 1))
                yield Letter(site, message, question.most + HEADER_BYTES + BYTES_PER_CELL * cells)

        for message in self.execute(letters()):
            question = waiting.popleft()
            site = question.task.site
            self.on_answer(question.task)
            if message is None:
                _note(self.absent, members[site].id)
                yield None
            else:
                self.up += message.nbytes * (site < len(clients))
                yield self._read(question, message, members[site].id)

    def _read(self, question: Question, message: Message, sender: str) -> Any:
        task = question.task
        try:
            answer = task.answer.model_validate_json(message.header)
            self.macs += answer.macs
            return question.read(answer, unpacked(message.payload))
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            fault = str(error) if type(error) is ValueError else "its answer is malformed"
            log.warning("Round %d left out %r: %.200s.", task.round, sender, fault)
            _note(self.left_out, sender)
            return None


def _note(ids: list[str], sender: str) -> None:
    if sender not in ids:
        ids.append(sender)
