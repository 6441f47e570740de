"""The reader of what a site sends."""

import random

import pytest

from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.chunks import CHUNK, FRAME, GONE, RECEIVED, Chunk
from fednas.study.mailbox import Mailbox, Pending

MOST = 3 * CHUNK


@pytest.fixture
def waiting(tmp_path):
    def waiting():
        pending = Pending.of(Envelope(0, Message(b"{}", bytes(CHUNK)), MOST), b"terms", tmp_path)
        mailbox = Mailbox("north", b"terms")
        mailbox.envelopes.append(pending)
        return mailbox, pending

    return waiting


@pytest.mark.parametrize("sizes", [(2, 0), (5, CHUNK - 5), (CHUNK + 1, CHUNK), (9, 2 * CHUNK)])
def test_an_answer_arrives_whole_although_chunks_repeat(waiting, sizes):
    (mailbox, pending), rng = waiting(), random.Random(0)
    answer = Message(*map(rng.randbytes, sizes))
    *early, last = range(0, answer.nbytes, CHUNK)
    for offset in (*early, *early, last):
        assert not pending.done.done()
        assert mailbox.serve("put", Chunk.of(pending.id, *answer, offset).framed()) == RECEIVED
    assert pending.done.done()
    assert pending.answer() == answer
    assert mailbox.serve("poll", b"") == b""


def test_an_oversized_answer_is_refused_by_name_at_its_first_chunk(waiting, warnings, tmp_path):
    mailbox, pending = waiting()
    assert mailbox.serve("put", Chunk(pending.id, 2, 2**60, 0, bytes(CHUNK)).framed()) == GONE
    assert pending.answer() == Message(b"", b"")
    assert list(tmp_path.iterdir()) == []
    assert "'north'" in warnings[0]


def test_no_request_raises_or_takes_more_room_than_the_answer_may(waiting, tmp_path):
    rng, edges = random.Random(0), [0, 1, 7, CHUNK - 1, CHUNK, 2 * CHUNK, MOST, MOST + 1, 2**64 - 1]
    replies, (mailbox, pending) = set(), waiting()
    for _ in range(4000):
        if pending.done.done():
            assert pending.answer().nbytes <= MOST
            pending.file.unlink(missing_ok=True)
            mailbox, pending = waiting()
        id = rng.choice([pending.id, pending.id, pending.id[:8] * 2, rng.randbytes(16)])
        frame = FRAME.pack(id, *rng.choices(edges, k=3)) + bytes(rng.choice(edges[:5]))
        frame = frame[: rng.choice([None, None, None, rng.randrange(60)])]
        reply = mailbox.serve(rng.choice(["put", "put", "get", "poll", "trouble", ""]), frame)
        replies.add(reply if len(reply) < FRAME.size else "chunk")
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MOST
    assert replies == {GONE, RECEIVED, "chunk"}
