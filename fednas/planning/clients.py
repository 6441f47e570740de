"""A run's clients, each with its images."""

from fednas.config.settings import Settings
from fednas.data.splits import Federation, make_federation
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.seeding import stream


def load_federation(settings: Settings) -> Federation:
    with activity(lambda: "Reading the data"):
        images = settings.dataset.read()
    shares = settings.val_share, settings.test_share
    personalized = settings.mode.personalized
    return make_federation(images, settings.partition, settings.seed, personalized, *shares)


def unseen_clients(settings: Settings, federation: Federation) -> frozenset[int]:
    """Those that never train: the same for every method, and at least one if any are asked for."""
    if not settings.unseen_clients:
        return frozenset()
    clients = len(federation.clients)
    count = max(1, round(settings.unseen_clients * clients))
    if count >= clients:
        raise FedNASError(
            f"unseen_clients={settings.unseen_clients:g} leaves none of the {clients} clients to "
            "train. Lower it."
        )
    return frozenset(stream(settings.seed, "unseen").permutation(clients)[:count].tolist())
