"""Prints `fednas --help`: the commands, the groups of settings, and every setting's value.

Hydra's own help copies all its configs for each group, which takes seconds.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import yaml

from fednas import config

HELP = """\
FedNAS: federated neural architecture search.

  fednas key=value ...           run an experiment, or go on with the same one
  fednas -m key=a,b ... out=DIR  run a sweep
  fednas ... --cfg job --resolve show the settings, and run nothing
  fednas resume DIR [rounds=N]   continue or extend a run with the settings that it stored
  fednas prepare key=value ...   download and decode the data, and train nothing
  fednas report DIR ...          compare runs: tables, figures and report.html
  fednas export DIR              write a run's model as safetensors and ONNX
  fednas predict DIR IMAGE ...   classify images
  fednas evaluate DIR key=value  score a model on labelled images, with intervals
  fednas check                   test and time this machine's GPU or CPU
  fednas enrol KITS SITE ...     write the certificates for a study across machines
  fednas serve KITS key=value    run that study, at its coordinator
  fednas join KIT key=value ...  take part in it, at a site

Groups, chosen as group=option:

{groups}
Settings, changed as key=value:

{settings}"""


def show_help(overrides: Sequence[str], own_choices: Path | None) -> int:
    """Print the help, and return the exit code 0.

    Args:
        overrides: Settings as key=value, which are applied to the values that are shown.
        own_choices: The user's --config-dir, whose options are listed too.
    """
    choices: dict[str, set[str]] = defaultdict(set)
    for folder in filter(None, (config.CONF, own_choices)):
        for path in folder.glob("*/*.yaml"):
            choices[path.parent.name].add(path.stem)
    choices["experiment"] |= {path.stem for path in config.EXPERIMENTS.glob("*.yaml")}
    choices["baseline_model"] = choices["model"] - {"supernet", "derived"}
    groups = "".join(f"{group}: {', '.join(sorted(choices[group]))}\n" for group in sorted(choices))
    settings = yaml.safe_dump(config.composed(overrides, own_choices), sort_keys=False)
    print(HELP.format(groups=groups, settings=settings), end="")
    return 0
