"""A real hub and real links, with the real server, over lines that are slow or that break."""

import _thread
import asyncio
import errno
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from fednas.errors import FedNASError
from fednas.site.messages import Message
from fednas.study import connection, progress, responder
from fednas.study.hub import open_hub
from fednas.study.kits import enrol
from fednas.study.link import Link
from fednas.study.loop import background_loop
from fednas.study.mailbox import Mailbox
from fednas.study.transfers import WINDOW_SECONDS, SendWindow, Upload
from tests.study.lines import Direction, Line, echoing, envelope, message
from tests.study.studies import free_port, wait_until
from tests.support import REPOSITORY


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(responder, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr("fednas.study.link.REDIAL_SECONDS", 0.05)


@pytest.fixture
def kits(study, tmp_path):
    """A folder for kits that dial a line. `study` skips the test if there is no server."""
    return tmp_path / "relayed"


def server_of(kits):
    config = str(kits.resolve() / "nats-server.conf")
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "nats-server" and config in (process.info["cmdline"] or []):
            return process
    return None


def test_transfers_go_on_from_where_they_were_cut_and_both_ends_show_it(kits, monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(logging.getLogger("fednas"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "fednas")
    # No connection lasts for a whole message.
    line = Line(Direction(8e6), Direction(8e6), cut_after=300_000)
    with line.enrolled(kits, ["north"]), open_hub(kits) as hub, echoing(kits / "north"):
        assert list(hub.exchange(["north"], [envelope(600_000)], None)) == [message(600_000)]
    assert line.connections >= 5
    for pattern in ("Receiving: ", "Sending: ", "'north' (has received ", "'north' (has sent "):
        assert any(pattern in text and "of 600 KB" in text for text in caplog.messages), pattern


def test_a_line_that_goes_silent_is_dialled_again(kits, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    line = Line(cut_after=150_000, cuts_silently=True)
    with line.enrolled(kits, ["north"]), open_hub(kits) as hub, echoing(kits / "north"):
        assert list(hub.exchange(["north"], [envelope(100_000)], None)) == [message(100_000)]
    assert line.connections >= 2


@pytest.mark.parametrize("bytes_per_second", [8e3, 4e4, 1e6])
@pytest.mark.parametrize("start", [2**14, 2**22])
def test_the_window_settles_at_a_few_seconds_of_the_line(bytes_per_second, start):
    window = SendWindow(start)
    for _ in range(6):
        window.adapt(window.nbytes, 0.1 + window.nbytes / bytes_per_second)
    assert window.nbytes / bytes_per_second == pytest.approx(WINDOW_SECONDS, rel=0.1)


def test_small_messages_neither_grow_the_window_nor_shrink_it():
    window = SendWindow()
    for _ in range(500):
        window.adapt(1000, 0.2)
    assert window == SendWindow()


def test_the_next_envelope_leaves_without_another_request(study):
    with open_hub(study.kits) as hub, background_loop() as submit:
        link = Link(study.kits / "north", patience=None)
        _, second = hub.post(["north"], [envelope(10), envelope(50_000)])
        id, *first = submit(link.next_envelope()).result()
        submit(link.answer(id, *first)).result()
        wait_until(lambda: second.pending.bytes_sent == message(50_000).nbytes, seconds=30)
        assert submit(link.next_envelope()).result() == (second.pending.id, *message(50_000))
        submit(link.close()).result()


def test_many_sites_answer_at_once_while_the_coordinator_is_busy(study, monkeypatch, warnings):
    """All that they may have in flight waits in the server, which must not drop the coordinator."""
    sites = [f"site{number}" for number in range(24)]
    study.enrol(*sites)
    answer = message(2**22)
    monkeypatch.setattr("fednas.study.link.SendWindow", lambda: SendWindow(answer.nbytes))
    serve, request = Mailbox.serve, Upload.make_request
    chunk_sizes, sent_in_pause = [], []

    def counted_request(upload, offset, length):
        chunk_sizes.append(length)
        return request(upload, offset, length)

    def serve_after_a_pause(mailbox, verb, request):
        if verb == "put" and not sent_in_pause:
            wait_until(lambda: sum(chunk_sizes) > 2**25)
            time.sleep(1.5)
            sent_in_pause.append(sum(chunk_sizes))
        return serve(mailbox, verb, request)

    monkeypatch.setattr(Upload, "make_request", counted_request)
    monkeypatch.setattr(Mailbox, "serve", serve_after_a_pause)
    kits = [study.kits / site for site in sites]
    with open_hub(study.kits) as hub, echoing(*kits, reply=lambda *_: answer):
        wait_until(lambda: all(hub.mailbox(site).has_connected for site in sites))
        envelopes = [envelope(10, site) for site in range(len(sites))]
        assert sum(reply == answer for reply in hub.exchange(sites, envelopes, None)) == len(sites)
    assert sent_in_pause[0] <= 2**26
    assert warnings == []


def test_a_lost_connection_is_not_a_dead_server(study, warnings):
    with open_hub(study.kits) as hub, echoing(study.kits / "north"):
        assert list(hub.exchange(["north"], [envelope(10)], None)) == [message(10)]
        server = server_of(study.kits)
        (port,) = {x.laddr.port for x in server.net_connections()} - {study.port}
        (ours,) = [x for x in psutil.Process().net_connections() if x.raddr[1:] == (port,)]
        with socket.socket(fileno=os.dup(ours.fd)) as line:
            line.shutdown(socket.SHUT_RDWR)
        assert list(hub.exchange(["north"], [envelope(20)], None)) == [message(20)]
        assert server_of(study.kits) == server

        server.kill()
        assert list(hub.exchange(["north"], [envelope(30)], None)) == [message(30)]
    assert len(warnings) == 2
    assert "The connection to nats-server broke" in warnings[0]
    assert "nats-server has stopped" in warnings[1]


def test_a_lingering_exchange_waits_for_a_slow_site_and_not_for_an_absent_one(kits):
    line = Line(down=Direction(1e6))  # on which the envelope takes longer than the deadline
    sites = ["north", "south"]
    envelopes = [envelope(250_000, 0), envelope(10, 1)]
    thanks = Message(b"{}", b"")
    with (
        line.enrolled(kits, sites),
        open_hub(kits) as hub,
        echoing(kits / "north", reply=lambda *_: thanks),
    ):
        wait_until(lambda: hub.mailbox("north").has_connected)
        assert list(hub.exchange(sites, envelopes, deadline=1.5, linger=True)) == [thanks, None]


def test_a_full_disk_under_the_kits_is_named(study, monkeypatch):
    open_file = Path.open

    def open_on_full_disk(path, *arguments, **keywords):
        if path.parent.name.startswith(".spool-"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with (
        open_hub(study.kits) as hub,
        echoing(study.kits / "north"),
        pytest.raises(FedNASError, match=r"Cannot write .*kits.*: No space left"),
    ):
        list(hub.exchange(["north"], [envelope(10)], deadline=60))


def test_a_fault_on_the_networks_thread_reaches_whoever_waits(study, monkeypatch):
    monkeypatch.setattr(Mailbox, "_serve_put", lambda *_: 1 / 0)
    with (
        open_hub(study.kits) as hub,
        echoing(study.kits / "north"),
        pytest.raises(ZeroDivisionError),
    ):
        list(hub.exchange(["north"], [envelope(10)], deadline=60))


def test_a_damaged_enrolment_is_named_and_the_study_goes_on(study, warnings):
    with open_hub(study.kits) as hub, echoing(study.kits / "north"):
        (study.kits / "enrolment.json").write_text("{")
        wait_until(lambda: warnings, seconds=30)
        assert list(hub.exchange(["north"], [envelope(10)], None)) == [message(10)]
    assert len(warnings) == 1
    assert "enrolment.json is missing, damaged" in warnings[0]


@pytest.mark.parametrize("moves", [False, True], ids=["same port", "another port"])
def test_a_kit_that_is_replaced_during_a_study_is_served(kits, moves):
    line = Line()
    with line.enrolled(kits, ["north"]), open_hub(kits) as hub:
        with echoing(kits / "north"):
            assert list(hub.exchange(["north"], [envelope(10)], None)) == [message(10)]
        if moves:
            line.server_port = free_port()
        after = enrol(kits, None, ["north"], ["north"], listen=f"127.0.0.1:{line.server_port}")
        wait_until(lambda: hub.enrolment == after)
        if not moves:
            wait_until(lambda: "Reloaded server" in (kits / "nats-server.log").read_text())
        with echoing(kits / "north"):
            assert list(hub.exchange(["north"], [envelope(20)], 60)) == [message(20)]


def test_a_port_that_is_taken_is_named(study):
    with (
        socket.create_server(("127.0.0.1", study.port)),
        pytest.raises(FedNASError, match=r"already in use\. End the program"),
        open_hub(study.kits),
    ):
        pass


def test_the_server_ends_with_a_killed_coordinator_and_needs_no_other_program(study):
    program = """if True:
        import os, pathlib, sys
        from fednas.study.kits import Enrolment
        from fednas.study.server import NatsServer
        kits = pathlib.Path(sys.argv[1])
        server = NatsServer(kits)
        os.environ["PATH"] = ""
        server.start(Enrolment.of(kits))
        sys.stdin.read()
    """
    command = [sys.executable, "-c", program, study.kits]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=REPOSITORY) as coordinator:
        wait_until(lambda: server_of(study.kits), seconds=60)
        coordinator.kill()
    wait_until(lambda: not server_of(study.kits), seconds=30)


def test_ctrl_c_ends_a_wait_although_no_signal_wakes_the_thread(request):
    """As on Windows, where a signal's handler runs only once the main thread wakes by itself."""

    async def interrupt_and_wait():
        await asyncio.sleep(0.1)
        _thread.interrupt_main()
        await asyncio.sleep(30)
        finished.set()

    # A shell starts a background job with this signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    finished = threading.Event()
    with background_loop() as submit, pytest.raises(KeyboardInterrupt):
        submit(interrupt_and_wait()).result()
    assert not finished.is_set()
