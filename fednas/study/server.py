"""The coordinator's `nats-server`: who may connect to it, and what each may read and write."""

import json
import os
import shlex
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
from fednas.study.certificates import AUTHORITY, COORDINATOR, SERVER, dns_name
from fednas.study.chunks import MAX_CHUNK_BYTES
from fednas.study.kits import SERVER_PROGRAM, Enrolment, port_of

BYTES_IN_FLIGHT = 2**26  # which all sites share, so that the server's memory has a bound
PROBE_INBOX = "probes"
FIRST_OPEN_PORT = 1024  # on Linux, only root may listen below it

INSTALL = (
    "`fednas serve` needs the program nats-server. Install it with `apt install nats-server`, "
    "`brew install nats-server` or `conda install -c conda-forge nats-server`."
)
# Runs a command, and kills its process group once standard input closes. That pipe closes however
# the coordinator ends. Linux's signal on a parent's death would be lost after `setcap`.
TIED_TO_STDIN = 'exec 3<&0; (read -r line <&3; kill -s KILL 0) & exec "$@"'


class NatsServer:
    """Sites reach it by WebSocket over TLS. The coordinator has a port of its own, on loopback."""

    def __init__(self, kits: Path) -> None:
        program = _find_program()
        if program is None:
            raise FedNASError(INSTALL)
        self.port = 0  # the coordinator's
        self._program = program
        self._kits = kits.resolve()
        self._config = self._kits / f"{SERVER_PROGRAM}.conf"
        self._log = self._kits / f"{SERVER_PROGRAM}.log"
        self._listen = ""
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, enrolment: Enrolment) -> None:
        """Start the server, in place of any that runs for these kits. It listens a moment later."""
        self.stop()
        arguments = ["--config", str(self._config)]
        _kill_processes_with(arguments)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._listen = enrolment.listen
        self._write_config(enrolment)
        command = [self._program, *arguments]
        if os.name == "posix":
            command = ["/bin/sh", "-c", TIED_TO_STDIN, "sh", *command]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def reload(self, enrolment: Enrolment) -> bool:
        """Admit these sites, and cut all others off. Give False if that takes a new start."""
        if os.name != "posix" or self._process is None or enrolment.listen != self._listen:
            return False
        self._write_config(enrolment)
        self._process.send_signal(signal.SIGHUP)
        return True

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def failure(self) -> FedNASError:
        """Explain why the server did not come up, from the last line of its log."""
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()
        reason = lines[-1].rpartition("] ")[2] if lines else "its log is empty"
        if "bind: permission denied" in reason:
            advice = low_port_advice(port_of(self._listen))
        elif "bind: " in reason:
            advice = (
                "End the program that has this port. Or forward the port to a free one, and name "
                "that with `fednas enrol KITS --listen HOST:PORT`."
            )
        else:
            advice = f"{self._log} has its whole log."
        return FedNASError(f"nats-server does not answer on {self._listen}: {reason}. {advice}")

    def _write_config(self, enrolment: Enrolment) -> None:
        tls = {
            "cert_file": str(self._kits / f"{SERVER}.pem"),
            "key_file": str(self._kits / f"{SERVER}.key"),
            "ca_file": str(self._kits / f"{AUTHORITY}.pem"),
            "verify_and_map": True,
            "timeout": 30,
        }
        users = [_user(COORDINATOR, publish="in.>", subscribe=["up.>", f"{PROBE_INBOX}.>"])]
        for user in enrolment.users.values():
            # Its one response is to the coordinator's probe.
            users.append(
                _user(user, publish=f"up.{user}.*", subscribe=f"in.{user}.>", allow_responses=True)
            )
        config = {
            "listen": f"127.0.0.1:{self.port}",
            "tls": tls,
            "websocket": {"listen": enrolment.listen, "tls": tls, "handshake_timeout": "30s"},
            "authorization": {"timeout": 30, "users": users},
            "max_payload": MAX_CHUNK_BYTES + 1024,
            # The server drops a client for which more waits, and all sites send to one client.
            "max_pending": 4 * BYTES_IN_FLIGHT,
            "write_deadline": "120s",  # a slow line is no reason to drop a site
        }
        write_bytes(self._config, json.dumps(config, indent=1, ensure_ascii=False).encode())


def low_port_advice(port: int) -> str:
    """Say how an ordinary user can serve on a port such as 443."""
    program = _find_program()
    path = shlex.quote(os.path.realpath(program)) if program else "/usr/sbin/nats-server"
    return (
        f"On Linux, an ordinary user may not listen on port {port}. Allow it once, with "
        f"`sudo setcap cap_net_bind_service=+ep {path}`. Or forward that port to one from "
        f"{FIRST_OPEN_PORT} up, and name this with `fednas enrol KITS --listen HOST:PORT`."
    )


def _find_program() -> str | None:
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])  # as on Debian
    return shutil.which(SERVER_PROGRAM, path=search_path)


def _user(name: str, **permissions: Any) -> dict[str, Any]:
    return {"user": dns_name(name), "permissions": permissions}


def _kill_processes_with(last_arguments: list[str]) -> None:
    """End a server that a killed coordinator has left behind, as it does on Windows."""
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if command[-len(last_arguments) :] == last_arguments:
            with suppress(psutil.NoSuchProcess):
                process.kill()
