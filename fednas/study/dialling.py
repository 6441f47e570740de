"""How a site dials the coordinator, directly or through a proxy, and why that can fail."""

import os
import socket
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import aiohttp
import nats
import requests.utils
from nats.aio.client import Client
from nats.aio.transport import WebSocketTransport
from yarl import URL

from fednas.errors import FedNASError

DIAL_SECONDS = 30
LINE_ERRORS = (OSError, nats.errors.Error, aiohttp.ClientError)
# OpenSSL's reasons for refusing a certificate.
NOT_VALID_NOW, FOR_ANOTHER_HOST = (9, 10), (62, 64)


class Broken(ConnectionError):
    """The connection has ended, and no request on it will be answered."""


@dataclass(frozen=True)
class Proxy:
    url: URL  # which may hold a password
    variable: str  # that names it

    @classmethod
    def towards(cls, address: str) -> Self | None:
        """Find the proxy for HOST:PORT, from HTTPS_PROXY, ALL_PROXY and NO_PROXY."""
        proxies = requests.utils.get_environ_proxies(f"https://{address}")
        kind = "https" if "https" in proxies else "all"
        if kind not in proxies:
            return None
        variable = f"{kind}_proxy"
        if variable not in os.environ:
            variable = variable.upper()
        text = proxies[kind].strip()
        try:
            url = URL(text if "://" in text else f"http://{text}")
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise FedNASError(
                f"{variable} names no HTTP proxy, and FedNAS can use no other kind. Write it as "
                "http://HOST:PORT, or add the coordinator's host to NO_PROXY."
            )
        return cls(url, variable)

    def __str__(self) -> str:
        return f"proxy {self.url.host}:{self.url.port} in {self.variable}"

    def is_at(self, host: str | None, port: int | None) -> bool:
        return (host, port) == (self.url.raw_host, self.url.port)

    def tls_context(self) -> ssl.SSLContext:
        """Trust the system's authorities, and those that requests would."""
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        path = Path(bundle or requests.utils.DEFAULT_CA_BUNDLE_PATH)
        context = ssl.create_default_context()
        try:
            if path.is_dir():
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            raise FedNASError(
                f"Cannot read the certificates in {path}, to check the {self}. "
                "Mend REQUESTS_CA_BUNDLE."
            ) from error
        return context


class _Connector(aiohttp.TCPConnector):
    """aiohttp would check an https:// proxy against the study's authority."""

    def __init__(self, proxy: Proxy | None) -> None:
        super().__init__()
        self._proxy = proxy

    def _get_ssl_context(self, req: aiohttp.ClientRequest) -> ssl.SSLContext | None:
        if self._proxy and req.is_ssl() and self._proxy.is_at(req.url.raw_host, req.url.port):
            return self._proxy.tls_context()
        return super()._get_ssl_context(req)


class SiteClient(Client):
    """A NATS client for one connection. nats-py's would ignore the proxy, and hide a failure."""

    def __init__(self, proxy: Proxy | None) -> None:
        super().__init__()
        self._session = aiohttp.ClientSession(
            connector=_Connector(proxy), proxy=proxy.url if proxy else None
        )

    async def abort(self) -> None:
        """Hang up at once, without sending what is still queued for the line."""
        await self._session.close()
        await self.close()

    async def _select_next_server(self) -> None:
        self._current_server = self._server_pool[0]
        transport = WebSocketTransport()
        await transport._client.close()
        transport._client = self._session
        await transport.connect_tls(self._current_server.uri, self.ssl_context, 0, DIAL_SECONDS)
        self._transport = transport
        self._transport_encrypted = True


def explain(error: Exception, address: str, proxy: Proxy | None) -> str:
    """Say why there is no connection for now. Raise FedNASError where waiting would not help."""
    if proxy and (cause := _blame_proxy(error, address, proxy)):
        return cause
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        raise FedNASError(_describe_certificate(error, address, proxy)) from error
    if isinstance(error, nats.errors.Error) and "authorization violation" in str(error).lower():
        raise FedNASError(
            f"{address} no longer accepts this kit's certificate. Ask for a new kit."
        ) from error
    if _is_unknown_host(error):
        return f"The address {address} cannot be looked up. Check it, or set HTTPS_PROXY."
    route = f", through the {proxy}" if proxy else ""
    is_unanswered = isinstance(error, aiohttp.ClientConnectorError | TimeoutError | Broken)
    if is_unanswered and not isinstance(error, aiohttp.ClientSSLError):
        return (
            f"Nobody answers at {address}{route}. Check that address, and that `fednas serve` runs."
        )
    return f"{address} hung up{route}. It may not be the coordinator, or not know this certificate."


def _blame_proxy(error: Exception, address: str, proxy: Proxy) -> str | None:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        if error.status == 407:  # trying again could lock the account
            raise FedNASError(
                f"The {proxy} asks for a login, or refuses this one (HTTP 407). Give it as "
                f"{proxy.variable}={proxy.url.scheme}://USER:PASSWORD@HOST:PORT."
            ) from None
        if error.status >= 500:
            return (
                f"The {proxy} cannot reach {address} (HTTP {error.status}). Check that address, "
                "and that `fednas serve` runs."
            )
        return f"The {proxy} refuses {address} (HTTP {error.status}). Ask its operator to allow it."
    if not (
        isinstance(error, aiohttp.ClientConnectorError) and proxy.is_at(error.host, error.port)
    ):
        return None
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        raise FedNASError(
            f"The certificate of the {proxy} is not trusted. Name its authority's certificate in "
            "REQUESTS_CA_BUNDLE."
        ) from error
    if isinstance(error, aiohttp.ClientSSLError):
        return f"The {proxy} does not speak TLS. Write it with http:// instead of https://."
    if _is_unknown_host(error):
        return f"The {proxy} cannot be looked up. Check its name."
    return f"The {proxy} does not answer. Check it, or add the coordinator's host to NO_PROXY."


def _is_unknown_host(error: Exception) -> bool:
    return isinstance(getattr(error, "os_error", None), socket.gaierror)


def _describe_certificate(
    error: aiohttp.ClientConnectorCertificateError, address: str, proxy: Proxy | None
) -> str:
    reason = getattr(error.certificate_error, "verify_code", None)
    if reason in NOT_VALID_NOW:
        return (
            f"By this machine's clock it is {time.strftime('%Y-%m-%d')}, and the certificate of "
            f"{address} is not valid then. Set the clock, or ask for a new kit."
        )
    fault = "is for another address" if reason in FOR_ANOTHER_HOST else "is not this study's"
    middle = f"the {proxy} does not open" if proxy else "no firewall opens"
    return (
        f"The certificate of {address} {fault}. Check that this is the study's kit, and that "
        f"{middle} its TLS."
    )
