"""`fednas enrol KITS --host HOST:PORT SITE…`: write the certificates of a study's sites."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.console import console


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

    from fednas.study.kits import enrol

    kits = Path(options.kits).expanduser()
    enrolment = enrol(kits, options.host, options.sites, options.remove, options.listen)
    for site in options.sites:
        console.print(f"Hand {kits / site} to {site} alone: it holds that site's key.")
    console.print(f"Enrolled at {enrolment.address}: {', '.join(enrolment.users) or 'nobody'}.")
    return 0
