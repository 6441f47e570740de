"""Run FedNAS from a clone: `python run.py dataset=cifar10 mode=personalized`."""

import sys

SET_UP = "Run `make run`, or in a virtual environment `pip install -r requirements.txt`."

if __name__ == "__main__":
    # Kept to syntax that any Python reads, so that the wrong one gets this far.
    if not (3, 11) <= sys.version_info[:2] < (3, 14):
        sys.exit("FedNAS needs Python 3.11, 3.12 or 3.13, and this is " + sys.version.split()[0]
                 + ". Choose one with `make run PYTHON=python3.12`.")  # fmt: skip
    try:
        from fednas.cli import main

        sys.exit(main())
    except ModuleNotFoundError as error:
        sys.exit("The package " + repr(error.name) + " is not installed. " + SET_UP)
