"""`fednas prepare key=value …`: download and decode a run's data, and train nothing."""

from collections.abc import Sequence

from fednas.config import composed
from fednas.console import console, size
from fednas.heartbeat import activity

USAGE = """\
usage: fednas prepare key=value ...

Download and decode the data of the run that has these settings, fetch any pretrained weights, and
train nothing. That run then needs no network. The data's cache is the folder that FEDNAS_CACHE
names, or else the user's own.

example: fednas prepare dataset=gld23k mode=personalized"""


def main(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        console.print(USAGE)
        return 0
    config = composed(arguments)

    # Imported here, so that a mistyped key need not wait for torch.
    from fednas.config.combinations import refuse_nonsense
    from fednas.config.settings import Settings
    from fednas.planning.plan import Plan
    from fednas.planning.simulation import Simulation
    from fednas.running.preview import show_download
    from fednas.searches.blueprints import weights_file

    settings = Settings.checked(config)
    dataset = settings.dataset
    if settings.pretrained:
        refuse_nonsense(settings)
    if settings.pretrained and not settings.among_backbones:
        console.print(f"Pretrained weights: {weights_file(settings)}")
    if forecast := dataset.forecast():
        show_download(settings, forecast)
    with activity(lambda: "Reading the data"):
        images = dataset.load()
    count = len(images.train) + len(images.val) + len(images.test)
    clients = "" if images.owners is None else f", {len(set(images.owners) - {''}):,} clients"
    console.print(
        f"{dataset.name} is ready: {count:,} images, {len(images.classes):,} classes{clients}."
    )
    console.print(f"Cache: {images.pixels.path} ({size(images.pixels.path.stat().st_size)})")
    if settings.among_backbones:
        for path in Plan(settings, Simulation(settings).roster).recipe.fetch_weights():
            console.print(f"Pretrained weights: {path}")
    return 0
