"""A run's clients, each with its images."""

from fednas.config.settings import Settings
from fednas.data.splits import Federation, make_federation
from fednas.heartbeat import activity


def load_federation(settings: Settings) -> Federation:
    with activity(lambda: "Reading the data"):
        images = settings.dataset.read()
    return make_federation(images, settings.partition, settings.seed, settings.mode.personalized)
