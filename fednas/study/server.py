"""The coordinator's `nats-server`: who may connect to it, and what each may read and write."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fednas.atomic import write_bytes
from fednas.errors import FedNASError
from fednas.study.chunks import CHUNK
from fednas.study.kits import AUTHORITY, COORDINATOR, SERVER, Enrolment, dns_name

INSTALL = (
    "`fednas serve` needs the program nats-server. Install it with `apt install nats-server`, "
    "`brew install nats-server` or `conda install -c conda-forge nats-server`."
)


class NatsServer:
    """Sites reach it by WebSocket over TLS. The coordinator has a port of its own, on loopback."""

    def __init__(self, kits: Path) -> None:
        self._kits = kits.absolute()
        self._conf, self._log = self._kits / "nats-server.conf", self._kits / "nats-server.log"
        paths = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])  # Debian's place for it
        if not (program := shutil.which("nats-server", path=paths)):
            raise FedNASError(INSTALL)
        # On Linux, the system then ends it with a coordinator that is killed.
        tied = ["setpriv", "--pdeathsig", "KILL"] * bool(shutil.which("setpriv"))
        self._command = [*tied, program, "--config", str(self._conf)]
        self._process: subprocess.Popen[bytes] | None = None
        self.port = 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, enrolment: Enrolment) -> None:
        self.stop()
        for other in psutil.process_iter(["cmdline"]):  # that a killed coordinator has left
            if (other.info["cmdline"] or [])[-2:] == self._command[-2:]:
                with suppress(psutil.Error):
                    other.kill()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._configure(enrolment)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def admit(self, enrolment: Enrolment) -> None:
        """A site that is no longer enrolled is cut off at once."""
        if self._process and hasattr(signal, "SIGHUP"):
            self._configure(enrolment)
            self._process.send_signal(signal.SIGHUP)
        else:
            self.start(enrolment)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def failure(self, enrolment: Enrolment) -> FedNASError:
        last = "".join(self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-1:])
        return FedNASError(
            f"nats-server cannot listen on {enrolment.listen}: {last.rpartition('] ')[2]}. A port "
            "below 1024 needs rights. To forward it, give `fednas enrol KITS --listen HOST:PORT`."
        )

    def _configure(self, enrolment: Enrolment) -> None:
        def user(name: str, writes: str, reads: str) -> dict[str, Any]:
            return {"user": dns_name(name), "permissions": {"publish": writes, "subscribe": reads}}

        tls = {
            "cert_file": str(self._kits / f"{SERVER}.pem"),
            "key_file": str(self._kits / f"{SERVER}.key"),
            "ca_file": str(self._kits / f"{AUTHORITY}.pem"),
            "verify_and_map": True,
            "timeout": 30,
        }
        sites = [user(each, f"up.{each}.*", f"in.{each}.>") for each in enrolment.users.values()]
        conf = {
            "listen": f"127.0.0.1:{self.port}",
            "tls": tls,
            "websocket": {"listen": enrolment.listen, "tls": tls, "handshake_timeout": "30s"},
            "authorization": {"timeout": 30, "users": [user(COORDINATOR, "in.>", "up.>"), *sites]},
            "max_payload": CHUNK + 1024,
            "write_deadline": "120s",  # a slow link is no reason to drop a site
        }
        write_bytes(self._conf, json.dumps(conf, indent=1, ensure_ascii=False).encode())
