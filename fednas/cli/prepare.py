"""`fednas prepare key=value …` downloads and decodes a run's data, and trains nothing.

It also fetches the pretrained weights that the run needs, so that the run can then be offline.
"""

from collections.abc import Sequence

from fednas.config import composed
from fednas.console import console, size
from fednas.heartbeat import activity

USAGE = """\
usage: fednas prepare key=value ...

Download and decode the data of the run that has these settings, fetch any pretrained weights, and
train nothing. That run then needs no internet. The data is cached in the folder that FEDNAS_CACHE
names, or else in the user's cache folder.

example: fednas prepare dataset=gld23k mode=personalized"""


def main(arguments: Sequence[str]) -> int:
    """Run `fednas prepare` with the remaining command-line arguments, and return the exit code."""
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
    image_count = len(images.train) + len(images.val) + len(images.test)
    contents = f"{image_count:,} images, {len(images.classes):,} classes"
    if images.owners is not None:
        contents += f", {len(set(images.owners) - {''}):,} clients"
    console.print(f"{dataset.name} is ready: {contents}.")
    console.print(f"Cache: {images.pixels.path} ({size(images.pixels.path.stat().st_size)})")
    if settings.among_backbones:  # which networks that search tries depends on the data
        for path in Plan(settings, Simulation(settings).roster).recipe.fetch_weights():
            console.print(f"Pretrained weights: {path}")
    return 0
