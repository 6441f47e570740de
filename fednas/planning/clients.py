"""A run's clients, each with its images."""

from typing import get_args

from fednas.config.settings import Settings
from fednas.data.files.scale import Version
from fednas.data.splits import Federation, make_federation
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.seeding import stream
from fednas.store.folder import RunFolder


def load_federation(settings: Settings) -> Federation:
    with activity(lambda: "Reading the data"):
        images = settings.dataset.load()
    held_out = settings.val_share, settings.test_share, settings.official_test
    personalized = settings.mode.personalized
    return make_federation(images, settings.partition, settings.seed, personalized, *held_out)


def as_begun(settings: Settings, folder: RunFolder) -> Settings:
    """For `load_federation`: a run that has begun keeps the decoding that it began with."""
    if settings.dataset.decoding or not (folder.holds_a_run and folder.has_progress):
        return settings
    try:
        version = folder.identity().environment.get("decoding", "1")
    except FedNASError:  # the data's checksum still tells whether this one is right
        return settings
    if version not in map(str, get_args(Version)):
        raise FedNASError(f"{folder.path} read its images with a newer FedNAS. Upgrade this one.")
    dataset = settings.dataset.model_copy(update={"decoding": int(version)})
    return settings.model_copy(update={"dataset": dataset})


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
