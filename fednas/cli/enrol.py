"""`fednas enrol KITS --host HOST:PORT SITE…` adds sites to a study, or removes them.

A study is a run over real sites, such as hospitals, which connect to a coordinator. Each site gets
a kit: a folder with its certificate, its private key and the coordinator's address.
"""

import logging
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.console import console

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    """Run `fednas enrol` with the command line's remaining arguments, and return the exit code."""
    parser = ArgumentParser("fednas enrol", description="Add sites to a study, or remove them.")
    parser.add_argument("kits", metavar="KITS", help="the coordinator's folder of certificates")
    parser.add_argument("sites", nargs="*", metavar="SITE", help="each gets the folder KITS/SITE")
    parser.add_argument("--host", metavar="HOST:PORT", help="where sites reach the coordinator")
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where to listen, if --host is forwarded to it"
    )
    parser.add_argument(
        "--remove", metavar="SITE", nargs="+", action="extend", default=[], help="sites to shut out"
    )
    options = parser.parse_intermixed_args(arguments)

    from fednas.study.kits import enrol, port_of
    from fednas.study.server import FIRST_OPEN_PORT, low_port_advice

    kits = Path(options.kits).expanduser()
    enrolment = enrol(kits, options.host, options.sites, options.remove, options.listen)
    # Warn without trying the port: the user who runs `serve` may have fewer rights than this one.
    port = port_of(enrolment.listen)
    if (options.host or options.listen) and port < FIRST_OPEN_PORT and sys.platform == "linux":
        log.warning("%s Arrange that before you hand out the kits.", low_port_advice(port))
    for site in options.sites:
        console.print(f"Hand {kits / site} to {site} alone: it holds that site's key.")
    sites = ", ".join(enrolment.users) if enrolment.users else "nobody"
    console.print(f"Enrolled at {enrolment.address}: {sites}.")
    return 0
