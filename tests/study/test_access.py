"""Who gets in, and what one who is in can reach. The server is this test's own, on loopback."""

import asyncio
import datetime
import shutil
import ssl
import stat

import aiohttp
import nats
import pytest

from fednas.cli import main
from fednas.errors import FedNASError
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study import kits
from fednas.study.hub import open_hub
from fednas.study.kits import Kit, tls_context
from fednas.study.link import Link


def connect(folder):
    async def attempt():
        link = Link(folder, patience=0)
        try:
            await link.connect()
        finally:
            await link.close()

    asyncio.run(attempt())


def test_a_kit_holds_its_own_key_alone_and_nobody_else_can_read_one(study):
    keys = {path: path.read_bytes() for path in study.kits.rglob("*.key")}
    assert len(set(keys.values())) == len(keys) == 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    secret = [
        path.name for path in (study.kits / "north").iterdir() if b"PRIVATE" in path.read_bytes()
    ]
    assert secret == ["site.key"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["North"], "is enrolled already"),
        (["../east"], "a name of up to 60"),
        (["--remove", "east"], "is not enrolled"),
        (["--host", "127.0.0.2:1", "east"], "use a new folder"),
        (["--host", "https://127.0.0.1", "east"], "is no address"),
    ],
)
def test_enrolling_refuses_what_would_lose_or_confuse_a_kit(study, capsys, arguments, message):
    before = {path: path.read_bytes() for path in study.kits.rglob("*.*")}
    assert main(["enrol", str(study.kits), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in study.kits.rglob("*.*")} == before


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
        for kit, message in refused.items():
            with pytest.raises(FedNASError, match=message):
                connect(kit)
        with pytest.raises((aiohttp.ClientError, ssl.SSLError)):
            asyncio.run(without_certificate())
        with (
            pytest.raises(FedNASError, match="Another study is being served"),
            open_hub(study.kits),
        ):
            pass


def test_a_wrong_clock_is_named(study, tmp_path, monkeypatch):
    class NextYear(datetime.datetime):
        @classmethod
        def now(cls, zone):
            return datetime.datetime.now(zone) + datetime.timedelta(days=365)

    with open_hub(study.kits):
        # To a site whose clock is a year behind, the authority's certificate lies in the future.
        monkeypatch.setattr(kits, "datetime", NextYear)
        key = kits.serialization.load_pem_private_key(
            (study.kits / "authority.key").read_bytes(), None
        )
        monkeypatch.setattr(kits.ec, "generate_private_key", lambda _: key)
        kits._issue(tmp_path, tmp_path / "authority", None)
        shutil.copy(tmp_path / "authority.pem", study.kits / "north")
        with pytest.raises(FedNASError, match="By this machine's clock"):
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
        await meddler.publish(f"up.{south.user}.poll", reply=f"in.{north.user}.x")
        await meddler.publish(f"in.{south.user}.trap", b"forged")
        await meddler.publish(f"up.{north.user}.poll", reply=f"in.{south.user}.trap")
        # Each gets its own letter. These come after the others, so those have been dealt with.
        own = [
            await c.request(f"up.{k.user}.poll", timeout=30)
            for c, k in [(meddler, north), (victim, south)]
        ]
        await meddler.close()
        await victim.close()
        return denied, overheard + misdelivered, [each.data for each in own]

    with open_hub(study.kits) as hub:
        envelopes = [
            Envelope(0, Message(b"for north", b""), 0),
            Envelope(1, Message(b"for south", b""), 0),
        ]
        hub.post(["north", "south"], envelopes)
        denied, strayed, own = asyncio.run(meddle())
    assert sum("permissions violation" in each for each in denied) == 6
    assert strayed == []
    assert [each[-9:] for each in own] == [b"for north", b"for south"]
