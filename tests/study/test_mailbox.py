"""The reader of what a site sends."""

import random

import pytest

from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.chunks import CHUNK_FIELDS, GONE, MAX_CHUNK_BYTES, OK, SPAN_FIELDS, Chunk
from fednas.study.mailbox import Mailbox, PendingAnswer
from fednas.study.transfers import Upload

MAX_BYTES = 3000


@pytest.fixture
def waiting(tmp_path):
    def waiting():
        envelope = Envelope(0, Message(b"{}", bytes(2 * MAX_CHUNK_BYTES)), MAX_BYTES)
        pending = PendingAnswer.of(envelope, b"terms", tmp_path)
        mailbox = Mailbox("north", b"terms")
        mailbox.queue.append(pending)
        return mailbox, pending

    return waiting


@pytest.mark.parametrize("sizes", [(0, 0), (2, 0), (5, 995), (1001, 1000)])
def test_an_answer_arrives_whole_although_chunks_repeat_overlap_and_go_missing(waiting, sizes):
    mailbox, pending = waiting()
    rng = random.Random(0)
    answer = Message(*map(rng.randbytes, sizes))
    upload = Upload(pending.id, *answer)
    while not upload.is_complete:
        assert not pending.done.done()
        offset = min(max(0, upload.position + rng.randint(-40, 20)), upload.size)
        upload.take_reply(mailbox.serve("put", upload.make_request(offset, rng.randint(1, 80))))
    assert pending.done.done()
    assert pending.read_answer() == answer
    assert mailbox.serve("poll", b"100") is None


@pytest.mark.parametrize("seed", range(20))
def test_two_answers_of_one_size_are_never_mixed(waiting, seed):
    mailbox, pending = waiting()
    rng = random.Random(seed)
    answers = [Message(b"{}", rng.randbytes(998)) for _ in range(2)]
    uploads = [Upload(pending.id, *answer) for answer in answers]
    turn = 0
    while not pending.done.done():
        if rng.random() < 0.3:  # each goes on from where it believes that it was
            turn = 1 - turn
        upload = uploads[turn]
        upload.take_reply(mailbox.serve("put", upload.make_request(upload.position, 200)))
    assert pending.read_answer() == answers[turn]


def test_a_site_that_restarts_with_the_same_answer_goes_on_from_where_it_was(waiting):
    mailbox, pending = waiting()
    answer = Message(b"{}", bytes(998))
    mailbox.serve("put", Upload(pending.id, *answer).make_request(0, 700))
    assert mailbox.serve("put", Upload(pending.id, *answer).make_request(0, 100)) == b"700"


def test_an_oversized_answer_is_refused_by_name_at_its_first_chunk(waiting, warnings, tmp_path):
    mailbox, pending = waiting()
    assert (
        mailbox.serve("put", bytes(16) + Chunk(pending.id, 2, 2**60, 0, b"{}").to_bytes()) == GONE
    )
    assert pending.read_answer() == Message(b"", b"")
    assert list(tmp_path.iterdir()) == []
    assert "'north'" in warnings[0]


def test_no_request_raises_or_takes_more_room_than_the_answer_may(waiting, tmp_path):
    rng = random.Random(0)
    edges = [0, 1, 7, 1000, MAX_BYTES, MAX_BYTES + 1, 2**63, 2**64 - 1]
    replies = set()
    mailbox, pending = waiting()
    for _ in range(4000):
        if pending.done.done():
            assert pending.read_answer().nbytes <= MAX_BYTES
            pending.file.unlink(missing_ok=True)
            mailbox, pending = waiting()
        id = rng.choice([pending.id, pending.id, pending.id[:8] * 2, rng.randbytes(16)])
        chunk = CHUNK_FIELDS.pack(id, *rng.choices(edges, k=3)) + bytes(rng.choice(edges[:6]))
        span = SPAN_FIELDS.pack(id, *rng.choices(edges, k=2))
        count = b"%d" % rng.choice([-1, *edges])
        request = rng.choice([bytes(16) + chunk, bytes(16) + chunk, span, count])
        request = request[: rng.choice([None, None, None, rng.randrange(60)])]
        reply = mailbox.serve(rng.choice(["put", "put", "get", "poll", "trouble", ""]), request)
        assert len(reply) <= CHUNK_FIELDS.size + MAX_CHUNK_BYTES
        if reply.isdigit():
            replies.add("count")
        else:
            replies.add(reply if len(reply) < CHUNK_FIELDS.size else "chunk")
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MAX_BYTES
    assert replies == {GONE, OK, "count", "chunk"}
