"""Who gets in, and what one who is in can reach. The server is this test's own, on loopback."""

import asyncio
import shutil
import ssl
import stat
import struct

import aiohttp
import nats
import pytest

from fednas.cli import main
from fednas.errors import FedNASError
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study import kits, responder
from fednas.study.certificates import tls_context
from fednas.study.chunks import PROTOCOL
from fednas.study.hub import open_hub
from fednas.study.kits import Kit
from tests.study.lines import connect, echoing, envelope, message, redate


def test_a_kit_holds_its_own_key_alone_and_nobody_else_can_read_one(study):
    keys = {path: path.read_bytes() for path in study.kits.rglob("*.key")}
    assert len(set(keys.values())) == len(keys) == 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    secret = [
        path.name for path in (study.kits / "north").iterdir() if b"PRIVATE" in path.read_bytes()
    ]
    assert secret == ["site.key"]


def test_only_a_current_kit_of_this_study_gets_in(study, tmp_path):
    replaced = shutil.copytree(study.kits / "south", tmp_path / "replaced")
    study.enrol("south", "--remove", "south")
    kits.enrol(other := tmp_path / "other", f"127.0.0.1:{study.port}", ["north"])
    # Another study's certificate, from one who knows ours and a site's name there.
    forged = shutil.copytree(study.kits / "north", tmp_path / "forged")
    for name in ("site.key", "site.pem"):
        shutil.copy(other / "north" / name, forged)

    async def without_certificate():
        context = ssl.create_default_context(cafile=study.kits / "authority.pem")
        async with aiohttp.ClientSession() as session:
            await session.ws_connect(f"wss://127.0.0.1:{study.port}", ssl=context)

    with open_hub(study.kits):
        connect(study.kits / "south")
        refused = {
            replaced: "no longer accepts",
            other / "north": "is not this study's",
            forged: "hung up",
        }
        for kit, cause in refused.items():
            with pytest.raises(FedNASError, match=cause):
                connect(kit)
        with pytest.raises((aiohttp.ClientError, ssl.SSLError)):
            asyncio.run(without_certificate())
        with (
            pytest.raises(FedNASError, match="Another study is being served"),
            open_hub(study.kits),
        ):
            pass


@pytest.mark.parametrize("years", [-6, 1])
@pytest.mark.parametrize("holder", ["authority", "server", "coordinator"])
def test_a_coordinators_certificate_that_is_not_valid_now_is_named(study, capsys, holder, years):
    redate(study.kits / f"{holder}.pem", study.kits, years)
    assert main(["serve", str(study.kits)]) == 1
    assert f"{holder}.pem is valid only from" in capsys.readouterr().err


def test_a_coordinators_certificate_of_another_study_is_named(study, tmp_path):
    kits.enrol(tmp_path / "other", f"127.0.0.1:{study.port}", [])
    for name in ("server.key", "server.pem"):
        shutil.copy(tmp_path / "other" / name, study.kits)
    with pytest.raises(FedNASError, match="do not belong together"), open_hub(study.kits):
        pass


def test_a_site_names_a_certificate_that_is_not_valid_by_its_clock(study, monkeypatch):
    redate(study.kits / "north" / "site.pem", study.kits, years=1)
    with pytest.raises(FedNASError, match=r"By this machine's clock .*site\.pem"):
        connect(study.kits / "north")

    # A coordinator whose clock is a year ahead, and which therefore accepts its own certificate.
    redate(study.kits / "server.pem", study.kits, years=1)
    context = tls_context(study.kits, "coordinator")
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    monkeypatch.setattr(responder, "require_valid", lambda *_: None)
    monkeypatch.setattr(responder, "tls_context", lambda *_: context)
    with open_hub(study.kits), pytest.raises(FedNASError, match=r"clock .* of 127\.0\.0\.1"):
        connect(study.kits / "south")


def test_a_second_join_with_a_kit_is_turned_away_until_the_first_has_ended(study, warnings):
    with open_hub(study.kits) as hub:
        with echoing(study.kits / "north"):
            assert list(hub.exchange(["north"], [envelope(10)], None)) == [message(10)]
            with pytest.raises(FedNASError, match="Another `fednas join` is connected"):
                connect(study.kits / "north")
            assert list(hub.exchange(["north"], [envelope(20)], None)) == [message(20)]
        connect(study.kits / "north")
    assert len(warnings) == 1
    assert "A second `fednas join` called with the kit of 'north'" in warnings[0]


def test_a_site_of_another_version_is_told_to_install_the_same(study, warnings):
    kit = Kit.of(study.kits / "north")

    async def poll_as_version_0_3():
        context = tls_context(study.kits / "north", "site")
        client = await nats.connect(
            f"wss://{kit.address}", tls=context, inbox_prefix=f"in.{kit.user}"
        )
        reply = await client.request(f"up.{kit.user}.poll", timeout=30)
        await client.close()
        return reply.data

    with open_hub(study.kits) as hub:
        reply = asyncio.run(poll_as_version_0_3())
        assert not hub.mailbox("north").has_connected
    # That version reads this as a farewell in one chunk, and prints its payload as an error.
    _, header_size, size, offset = struct.unpack_from("!16sQQQ", reply)
    assert (size, offset) == (len(reply) - 40, 0)
    assert reply[40 : 40 + header_size] == b'{"kind":"farewell"}'
    assert b"Install the same version" in reply[40 + header_size :]
    assert "'north' has another version" in warnings[0]


def test_a_site_says_that_its_coordinator_has_another_version(study, monkeypatch):
    monkeypatch.setattr(responder, "PROTOCOL", "next")
    with open_hub(study.kits), pytest.raises(FedNASError, match="Install the same version"):
        connect(study.kits / "north")


def test_no_site_reads_or_writes_as_another(study):
    north, south = (Kit.of(study.kits / site) for site in ("north", "south"))

    async def meddle():
        denied, overheard, misdelivered = [], [], []

        async def client(kit, errors):
            async def note(error):
                errors.append(str(error))

            context = tls_context(study.kits / kit.site, "site")
            options = {"tls": context, "inbox_prefix": f"in.{kit.user}", "error_cb": note}
            return await nats.connect(f"wss://{kit.address}", **options)

        def into(messages):
            async def note(message):
                messages.append(message)

            return note

        meddler, victim = await client(north, denied), await client(south, [])
        await victim.subscribe(f"in.{south.user}.trap", cb=into(misdelivered))
        for subject in (">", "up.>", "in.>", f"in.{south.user}.>"):
            await meddler.subscribe(subject, cb=into(overheard))
        await meddler.publish(f"up.{south.user}.{PROTOCOL}-hello", reply=f"in.{north.user}.x")
        await meddler.publish(f"in.{south.user}.trap", b"forged")
        await meddler.publish(f"up.{north.user}.{PROTOCOL}-hello", reply=f"in.{south.user}.trap")
        # Each gets its own envelope. These come after the others, so those have been dealt with.
        replies = []
        for connection, kit in [(meddler, north), (victim, south)]:
            await connection.request(f"up.{kit.user}.{PROTOCOL}-hello", timeout=30)
            reply = await connection.request(f"up.{kit.user}.{PROTOCOL}-poll", b"100", timeout=30)
            replies.append(reply.data)
        await meddler.close()
        await victim.close()
        return denied, overheard + misdelivered, replies

    with open_hub(study.kits) as hub:
        envelopes = [
            Envelope(0, Message(b"for north", b""), 0),
            Envelope(1, Message(b"for south", b""), 0),
        ]
        hub.post(["north", "south"], envelopes)
        denied, strayed, replies = asyncio.run(meddle())
    assert sum("permissions violation" in each for each in denied) == 6
    assert strayed == []
    assert [reply[-9:] for reply in replies] == [b"for north", b"for south"]
