"""How a site connects to the coordinator, directly or through an HTTP proxy, and why that can fail.

An `address` is the coordinator's, as HOST:PORT. A kit is the folder with the site's certificate.
"""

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
NETWORK_ERRORS = (OSError, nats.errors.Error, aiohttp.ClientError)
# OpenSSL's codes for why it refuses a certificate.
NOT_VALID_NOW = (9, 10)
FOR_ANOTHER_HOST = (62, 64)


class ConnectionBroken(ConnectionError):
    """The connection has ended, and no request on it will be answered."""


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that the environment names."""

    url: URL  # may hold a password
    variable: str  # the environment variable that names the proxy

    @classmethod
    def for_address(cls, address: str) -> Self | None:
        """Return the proxy for HOST:PORT, by HTTPS_PROXY, ALL_PROXY and NO_PROXY, or None."""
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
        """Name the proxy for a message, without its password."""
        return f"proxy {self.url.host}:{self.url.port} in {self.variable}"

    def is_at(self, host: str | None, port: int | None) -> bool:
        """Tell whether that host and port are this proxy's."""
        return (host, port) == (self.url.raw_host, self.url.port)

    def tls_context(self) -> ssl.SSLContext:
        """Make the TLS settings that check an https:// proxy's own certificate.

        They trust the system's authorities, and those that the requests library would.
        """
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
                "Correct the path in REQUESTS_CA_BUNDLE."
            ) from error
        return context


class _Connector(aiohttp.TCPConnector):
    """A connector that checks an https:// proxy against the usual certificate authorities.

    aiohttp's own would check it against the study's authority.
    """

    def __init__(self, proxy: Proxy | None) -> None:
        super().__init__()
        self._proxy = proxy

    def _get_ssl_context(self, req: aiohttp.ClientRequest) -> ssl.SSLContext | None:
        """Return the proxy's TLS settings for a request to the proxy, and else the usual ones."""
        if self._proxy and req.is_ssl() and self._proxy.is_at(req.url.raw_host, req.url.port):
            return self._proxy.tls_context()
        return super()._get_ssl_context(req)


class SiteClient(Client):
    """A NATS client for one WebSocket connection, through the proxy if there is one.

    nats-py's own would ignore the proxy, and hide why a connection failed.
    """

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
        """Connect to the one server through this client's session, and let any error through.

        This replaces the step of nats-py's `connect` that tries each server in turn.
        """
        self._current_server = self._server_pool[0]
        transport = WebSocketTransport()
        await transport._client.close()
        transport._client = self._session
        await transport.connect_tls(self._current_server.uri, self.ssl_context, 0, DIAL_SECONDS)
        self._transport = transport
        self._transport_encrypted = True


def explain_failure(error: Exception, address: str, proxy: Proxy | None) -> str:
    """Return a message on why a connection failed, if trying again may help, or else raise it.

    Args:
        error: What the attempt to connect raised.
        address: The coordinator's HOST:PORT.
        proxy: The proxy that the attempt went through, if any.
    """
    if proxy:
        cause = _explain_proxy_failure(error, address, proxy)
        if cause:
            return cause
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        raise FedNASError(_explain_bad_certificate(error, address, proxy)) from error
    if isinstance(error, nats.errors.Error) and "authorization violation" in str(error).lower():
        raise FedNASError(
            f"{address} no longer accepts this kit's certificate. Ask for a new kit."
        ) from error
    if _is_unknown_host(error):
        return f"The address {address} cannot be looked up. Check it, or set HTTPS_PROXY."
    route = f", through the {proxy}" if proxy else ""
    is_unanswered = isinstance(
        error, aiohttp.ClientConnectorError | TimeoutError | ConnectionBroken
    )
    if is_unanswered and not isinstance(error, aiohttp.ClientSSLError):
        return (
            f"Nobody answers at {address}{route}. Check that address, and that `fednas serve` runs."
        )
    return (
        f"{address} hung up{route}. Check that this is the coordinator's address, and that this "
        "kit is from its study."
    )


def _explain_proxy_failure(error: Exception, address: str, proxy: Proxy) -> str | None:
    """Return a message if the proxy caused that connection error, and None if it did not.

    Raises FedNASError where trying again would not help: for a refused login, or an untrusted
    certificate.
    """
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
    """Tell whether a connection error comes from a failed DNS lookup."""
    return isinstance(getattr(error, "os_error", None), socket.gaierror)


def _explain_bad_certificate(
    error: aiohttp.ClientConnectorCertificateError, address: str, proxy: Proxy | None
) -> str:
    """Return a message on why this site refused the certificate shown at that address."""
    reason = getattr(error.certificate_error, "verify_code", None)
    if reason in NOT_VALID_NOW:
        return (
            f"By this machine's clock it is {time.strftime('%Y-%m-%d')}, and the certificate of "
            f"{address} is not valid then. Set the clock, or ask for a new kit."
        )
    problem = "is for another address" if reason in FOR_ANOTHER_HOST else "is not this study's"
    interception = f"the {proxy} does not decrypt" if proxy else "no firewall decrypts"
    return (
        f"The certificate of {address} {problem}. Check that this is the study's kit, and that "
        f"{interception} the connection."
    )
