"""Sites' names, and kits that are written, lost or old."""

import errno
import os
import shutil
import subprocess
import sys
import unicodedata

import pytest

from fednas.cli import main
from fednas.study.hub import open_hub
from fednas.study.kits import Enrolment, Kit
from tests.study.lines import echoing, envelope, message, redate
from tests.support import REPOSITORY

DECOMPOSED = unicodedata.normalize("NFD", "Zürich")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_ordinary_names_get_kits_that_work(study):
    typed = ["St. Mary's", "दिल्ली", DECOMPOSED, "Children’s (A&E), Hosp.", "بیمارستان\u200cها"]
    study.enrol(*typed)
    sites = [Kit.of(study.kits / name).site for name in typed]
    assert sites == [*typed[:2], "Z\u00fcrich", *typed[3:]]
    with open_hub(study.kits) as hub, echoing(*(study.kits / name for name in typed)):
        envelopes = [envelope(site, site) for site in range(len(sites))]
        assert list(hub.exchange(sites, envelopes, None)) == list(map(message, range(len(sites))))


def test_both_spellings_of_a_name_are_one_site(study, capsys):
    study.enrol(DECOMPOSED)
    assert main(["enrol", str(study.kits), "Z\u00fcrich"]) == 1
    assert "is enrolled already" in capsys.readouterr().err
    study.enrol("--remove", "Z\u00fcrich")
    assert not (study.kits / DECOMPOSED).exists()
    assert list(Enrolment.of(study.kits).users) == ["north", "south"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["North"], "is enrolled already"),
        *[([name], "a name of up to 60") for name in ("../east", "a/b", ".lock", "a\nb", "a ", "")],
        (["a\u202eb"], "a name of up to 60"),
        (["a" * 61], "a name of up to 60"),
        (["nats-server.log"], "a coordinator's file"),
        (["Authority.key"], "a coordinator's file"),
        (["--remove", "east"], "is not enrolled"),
        (["--host", "127.0.0.2:1", "east"], "use a new folder"),
        (["--host", "https://127.0.0.1", "east"], "is not an address"),
    ],
)
def test_enrolling_refuses_what_would_lose_or_confuse_a_kit(study, capsys, arguments, cause):
    before = contents(study.kits)
    assert main(["enrol", str(study.kits), *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert contents(study.kits) == before


def test_a_full_disk_loses_no_kit(study, capsys, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(study.kits)
    monkeypatch.setattr(shutil, "copyfile", full_disk)
    assert main(["enrol", str(study.kits), "north", "--remove", "north"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert contents(study.kits) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems let anyone have any port")
def test_a_port_that_needs_rights_is_named_with_its_remedy(tmp_path, capsys):
    assert main(["enrol", str(tmp_path), "--host", "127.0.0.1:443", "north"]) == 0
    assert "setcap cap_net_bind_service=+ep" in capsys.readouterr().err
    assert main(["enrol", str(tmp_path), "--listen", "127.0.0.1:4443"]) == 0
    assert capsys.readouterr().err == ""


def test_released_kits_still_connect_and_enrol(study, tmp_path):
    stored = REPOSITORY / "tests/fixtures/release-931ba58/kits"
    kits = shutil.copytree(stored, tmp_path / "released")
    # The copy gets a free port and today's dates. Its keys, names and formats stay.
    for path in kits.rglob("*.json"):
        path.write_text(path.read_text().replace("127.0.0.1:24931", f"127.0.0.1:{study.port}"))
    for path in kits.rglob("*.pem"):
        redate(path, kits, years=0)
    assert main(["enrol", str(kits), "east"]) == 0
    sites = ["north", "south", "east"]
    with open_hub(kits) as hub, echoing(*(kits / site for site in sites)):
        envelopes = [envelope(10, site) for site in range(3)]
        assert list(hub.exchange(sites, envelopes, None)) == [message(10)] * 3


def test_a_missing_install_is_named():
    program = "import sys; sys.modules['nats'] = None; import fednas.study.link"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=REPOSITORY)
    assert b"Real sites are an optional install" in done.stderr
