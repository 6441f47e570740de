"""A site behind a proxy. The proxy is this test's own, and leads only to this test's server."""

import base64
import os
import ssl

import pytest

from fednas.errors import FedNASError
from fednas.study.dialling import Proxy
from fednas.study.hub import open_hub
from fednas.study.kits import enrol
from tests.study.lines import connect, echoing, envelope, message, proxy_to
from tests.study.studies import free_port


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://a:1"}, None),
        ({"HTTPS_PROXY": "proxy:3128"}, "http://proxy:3128"),
        ({"HTTPS_PROXY": "me:secret@proxy:3128"}, "http://me:secret@proxy:3128"),
        ({"ALL_PROXY": "https://a:1"}, "https://a:1"),
        ({"ALL_PROXY": "socks5://a:1", "https_proxy": "b:2"}, "http://b:2"),
        ({"HTTPS_PROXY": "a:1", "NO_PROXY": "localhost, 127.0.0.0/8"}, None),
        ({"HTTPS_PROXY": "a:1", "NO_PROXY": "*"}, None),
        ({"HTTPS_PROXY": "a:1", "NO_PROXY": "127.1.0.0/16"}, "http://a:1"),
    ],
)
def test_the_variables_are_read_as_people_write_them(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = Proxy.for_address("127.0.0.1:443")
    assert (str(proxy.url) if proxy else None) == expected


@pytest.mark.parametrize("value", ["socks5://127.0.0.1:1", "http://127.0.0.1:port", "http://"])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(FedNASError, match="ALL_PROXY names no HTTP proxy"):
        Proxy.for_address("127.0.0.1:443")


def test_a_proxy_without_a_scheme_gets_its_login(study, monkeypatch):
    with open_hub(study.kits), proxy_to(study.port) as (address, requests):
        monkeypatch.setenv("HTTPS_PROXY", f"me:p%40ss@{address}")
        connect(study.kits / "north")
    assert requests[0].startswith(b"CONNECT 127.0.0.1:%d " % study.port)
    assert b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss") in requests[0]


def test_an_https_proxy_is_checked_against_its_own_authority(study, tmp_path, monkeypatch):
    clinic = tmp_path / "clinic"
    enrol(clinic, "127.0.0.1:1", [])  # for a certificate that has nothing to do with the study
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(clinic / "server.pem", clinic / "server.key")
    with open_hub(study.kits) as hub, proxy_to(study.port, tls=tls) as (address, requests):
        monkeypatch.setenv("HTTPS_PROXY", f"https://{address}")
        with pytest.raises(FedNASError, match=f"certificate of the proxy {address} in HTTPS_PROXY"):
            connect(study.kits / "north")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(clinic / "authority.pem"))
        with echoing(study.kits / "north"):
            assert list(hub.exchange(["north"], [envelope(10**6)], 60)) == [message(10**6)]
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("scheme", "status", "cause"),
    [
        ("http", "407 Proxy Authorization Required", "asks for a login"),
        ("http", "403 Forbidden", "refuses 127.0.0.1"),
        ("http", "502 Bad Gateway", "cannot reach 127.0.0.1"),
        ("https", "400 Bad Request", "does not speak TLS"),
    ],
)
def test_a_proxy_that_is_the_cause_is_named(study, monkeypatch, scheme, status, cause):
    with proxy_to(study.port, status) as (address, _):
        monkeypatch.setenv("https_proxy", f"{scheme}://me:secret@{address}")
        with pytest.raises(FedNASError, match=f"proxy {address} in https_proxy {cause}") as error:
            connect(study.kits / "north")
    assert "secret" not in str(error.value)


def test_a_proxy_that_is_not_there_is_named(study, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"127.0.0.1:{free_port()}")
    with pytest.raises(FedNASError, match="in ALL_PROXY does not answer"):
        connect(study.kits / "north")
