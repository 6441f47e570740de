"""`fednas enrol KITS --host HOST:PORT SITE…`: write the certificates of a study's sites."""

import logging
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.console import console

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas enrol", description="Add sites to a study, or remove them.")
    parser.add_argument("kits", metavar="KITS", help="the coordinator's folder of certificates")
    parser.add_argument("sites", nargs="*", metavar="SITE", help="each gets the folder KITS/SITE")
    parser.add_argument("--host", metavar="HOST:PORT", help="where sites reach the coordinator")
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where that is forwarded to, if it is"
    )
    parser.add_argument("--remove", metavar="SITE", nargs="+", action="extend", default=[])
    options = parser.parse_intermixed_args(arguments)

    from fednas.study.kits import enrol, port_of
    from fednas.study.server import FIRST_OPEN_PORT, low_port_advice

    kits = Path(options.kits).expanduser()
    enrolment = enrol(kits, options.host, options.sites, options.remove, options.listen)
    # Whoever enrols may have rights that whoever serves will lack, so no port is tried.
    port = port_of(enrolment.listen)
    if (options.host or options.listen) and port < FIRST_OPEN_PORT and sys.platform == "linux":
        log.warning("%s See to that before you hand out the kits.", low_port_advice(port))
    for site in options.sites:
        console.print(f"Hand {kits / site} to {site} alone: it holds that site's key.")
    sites = ", ".join(enrolment.users) if enrolment.users else "nobody"
    console.print(f"Enrolled at {enrolment.address}: {sites}.")
    return 0
