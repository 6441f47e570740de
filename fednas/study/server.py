"""The coordinator's message server, `nats-server`: its process, and its configuration.

The configuration says who may connect, and what each may read and write. It is made from the
enrolment, which is the list of sites in the `kits` folder that `fednas enrol` wrote.
"""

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

BYTES_IN_FLIGHT = 2**26  # all sites share this many, so that the server's memory has a bound
PROBE_INBOX = "probes"  # where a site's process confirms that it still runs
FIRST_OPEN_PORT = 1024  # on Linux, only root may listen below it

HOW_TO_INSTALL = (
    "`fednas serve` needs the program nats-server. Install it with `apt install nats-server`, "
    "`brew install nats-server` or `conda install -c conda-forge nats-server`."
)
# Runs a command, and kills its process group once standard input closes. That pipe closes however
# the coordinator ends. Linux's signal on a parent's death would be lost after `setcap`.
TIED_TO_STDIN = 'exec 3<&0; (read -r line <&3; kill -s KILL 0) & exec "$@"'


class NatsServer:
    """A nats-server child process.

    Sites reach it by WebSocket over TLS. The coordinator has a port of its own, on loopback.
    """

    def __init__(self, kits: Path) -> None:
        """Find the program, without starting it. Its configuration and log go into `kits`."""
        program = _find_program()
        if program is None:
            raise FedNASError(HOW_TO_INSTALL)
        self.port = 0  # on loopback, for the coordinator's own connection
        self._program = program
        self._kits = kits.resolve()
        self._config_file = self._kits / f"{SERVER_PROGRAM}.conf"
        self._log_file = self._kits / f"{SERVER_PROGRAM}.log"
        self._listen = ""
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        """Whether the process has been started, and has not ended."""
        return self._process is not None and self._process.poll() is None

    def start(self, enrolment: Enrolment) -> None:
        """Start the server for those sites, in place of any earlier one. It listens a bit later."""
        self.stop()
        arguments = ["--config", str(self._config_file)]
        _kill_leftover_server(arguments)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._listen = enrolment.listen
        self._write_config(enrolment)
        command = [self._program, *arguments]
        if os.name == "posix":
            command = ["/bin/sh", "-c", TIED_TO_STDIN, "sh", *command]
        with self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def reload(self, enrolment: Enrolment) -> bool:
        """Make the running server admit these sites, and cut all others off.

        Returns:
            False if that needs a restart: on Windows, or for another address to listen on.
        """
        if os.name != "posix" or self._process is None or enrolment.listen != self._listen:
            return False
        self._write_config(enrolment)
        self._process.send_signal(signal.SIGHUP)
        return True

    def stop(self) -> None:
        """Kill the process, if there is one, and wait until it has ended."""
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def startup_error(self) -> FedNASError:
        """Return an error that explains why the server did not start, from its log's last line."""
        lines = self._log_file.read_text(encoding="utf-8", errors="replace").splitlines()
        reason = lines[-1].rpartition("] ")[2] if lines else "its log is empty"
        if "bind: permission denied" in reason:
            advice = low_port_advice(port_of(self._listen))
        elif "bind: " in reason:
            advice = (
                "End the program that has this port. Or forward the port to a free one, and name "
                "that with `fednas enrol KITS --listen HOST:PORT`."
            )
        else:
            advice = f"{self._log_file} has its whole log."
        return FedNASError(f"nats-server does not answer on {self._listen}: {reason}. {advice}")

    def _write_config(self, enrolment: Enrolment) -> None:
        """Write the configuration, in which each site can read and write only its own subjects."""
        tls = {
            "cert_file": str(self._kits / f"{SERVER}.pem"),
            "key_file": str(self._kits / f"{SERVER}.key"),
            "ca_file": str(self._kits / f"{AUTHORITY}.pem"),
            "verify_and_map": True,
            "timeout": 30,
        }
        users = [_user_entry(COORDINATOR, publish="in.>", subscribe=["up.>", f"{PROBE_INBOX}.>"])]
        for user in enrolment.users.values():
            # A site's only response is to the coordinator's question whether it still runs.
            users.append(
                _user_entry(
                    user, publish=f"up.{user}.*", subscribe=f"in.{user}.>", allow_responses=True
                )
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
        write_bytes(self._config_file, json.dumps(config, indent=1, ensure_ascii=False).encode())


def low_port_advice(port: int) -> str:
    """Return advice on how an ordinary user can serve on a port below 1024, such as 443."""
    program = _find_program()
    path = shlex.quote(os.path.realpath(program)) if program else "/usr/sbin/nats-server"
    return (
        f"On Linux, an ordinary user may not listen on port {port}. Allow it once, with "
        f"`sudo setcap cap_net_bind_service=+ep {path}`. Or forward that port to one from "
        f"{FIRST_OPEN_PORT} up, and name this with `fednas enrol KITS --listen HOST:PORT`."
    )


def _find_program() -> str | None:
    """Return the path of nats-server, or None if it is not installed."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])  # as on Debian
    return shutil.which(SERVER_PROGRAM, path=search_path)


def _user_entry(name: str, **permissions: Any) -> dict[str, Any]:
    """Return the configuration's entry for one user, with nats-server's permissions as given."""
    return {"user": dns_name(name), "permissions": permissions}


def _kill_leftover_server(last_arguments: list[str]) -> None:
    """Kill any process whose command line ends in those arguments.

    On Windows, a coordinator that is killed leaves its server running.
    """
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if command[-len(last_arguments) :] == last_arguments:
            with suppress(psutil.NoSuchProcess):
                process.kill()
