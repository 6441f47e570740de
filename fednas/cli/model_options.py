"""How `fednas export` and `fednas predict` are told which model to take."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fednas.inference.classifier import Classifier


def model_parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(f"fednas {command}", description=description)
    parser.add_argument("folder", metavar="DIR", help="a finished run's folder, or an exported one")
    parser.add_argument("--client", metavar="ID", help="that client's own model, as it was scored")
    parser.add_argument("--data", metavar="PATH", help="where the run's dataset.root has moved to")
    parser.add_argument(
        "--trust", action="store_true", help="let DIR import code that is not part of FedNAS"
    )
    return parser


def chosen_model(options: Namespace) -> "Classifier":
    from fednas.inference.loading import load_model  # here, so that --help need not wait for torch

    return load_model(options.folder, options.client, data=options.data, trust=options.trust)
