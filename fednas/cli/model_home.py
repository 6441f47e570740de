"""Finds a model's "home", and reads the model's own images there.

The home is the folder of the simulated run, or of the real site (the `out` of `fednas join`), that
the model comes from. A client is one site. `SiteImages` are a model's training, validation and test
images, and `SeenImages` is a record of the first two kinds that needs no data.
"""

import os
import re
from contextlib import chdir
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from fednas.config import literal
from fednas.data.splits import Federation
from fednas.errors import FedNASError
from fednas.inference.card import is_personalized, is_private
from fednas.inference.seen import SeenImages
from fednas.inference.site_images import SiteImages
from fednas.site.storage import COMMON, SITES, simulated_folder
from fednas.store.stored import EXPORT, RESULTS, StoredRun
from fednas.study.records import STUDY, JoinedStudy

# Matches the folders below a home that hold its models or their default exports, such as
# "export/client-north/" or "sites/0/common/". It repeats, since an export can be exported again.
MODEL_PLACES = re.compile(rf"(({EXPORT}(-int8)?(/client-[^/]*)?|{COMMON}|{SITES}/[^/]+)/)+")
NO_RECORD = "The folder has no record of its training images."


@dataclass
class Home:
    """The folder of a simulated run or of a real site, from which its data can be read again."""

    folder: Path
    data: str | None  # where its dataset.root has moved to
    trust: bool  # whether its settings may name Python code that is not part of FedNAS
    _federation: Federation | None = field(default=None, init=False, repr=False)

    @classmethod
    def find(cls, source: Path, data: str | None, trust: bool) -> Self | None:
        """Find the home of a model. A copied export and a real study's coordinator have none.

        Args:
            source: The model's folder, or one of its files.
            data: Where the home's dataset has moved to, if it has.
            trust: Whether the home's settings may name Python code that is not part of FedNAS.
        """
        source = source.resolve().parent if source.is_file() else source.resolve()
        for folder in (source, *source.parents):
            if folder != source and not _is_model_place(source.relative_to(folder)):
                continue
            if (folder / STUDY).is_file():
                return cls(folder, data, trust)
            if (folder / RESULTS).is_file():
                is_simulated = StoredRun(folder).results.get("simulated") is not False
                return cls(folder, data, trust) if is_simulated else None
        return None

    @cached_property
    def joined(self) -> JoinedStudy | None:
        """The study that this real site took part in, or None for a simulation."""
        return JoinedStudy.of(self.folder) if (self.folder / STUDY).is_file() else None

    @cached_property
    def run(self) -> StoredRun:
        """The simulated run in this folder."""
        return StoredRun(self.folder)

    @property
    def is_private(self) -> bool:
        """Whether the study or the run was trained under differential privacy."""
        if self.joined:
            return self.joined.config.settings.get("privacy.name") == "dp"
        return is_private(self.run.results)

    def read_site_images(self, client_id: str | None, purpose: str) -> SiteImages:
        """Read a model's training, validation and test images again.

        Args:
            client_id: The client whose model it is, or None for the global model.
            purpose: A sentence on what needs the images, with which any error begins.
        """
        if self.joined:
            return self._read_real_site(self.joined, purpose)
        federation = self._read_federation(purpose)
        for client in federation.clients:
            if client.id == client_id:
                return SiteImages.of_client(federation.images, client)
        return SiteImages.of_all(federation, self._unseen_clients)

    def gather_seen_images(self, client_id: str | None) -> SeenImages:
        """Gather all images here that went into a model, from the stored records if there are any.

        Args:
            client_id: The client whose model it is, or None for the global model.
        """
        if self.joined:
            record = SeenImages.load(self.folder)
            return record or SeenImages.of(self._read_real_site(self.joined, NO_RECORD))
        # Other clients' images have trained it too, through the global model.
        results = self.run.results
        adapted_id = client_id if is_personalized(results) else None
        indices = [
            index
            for index, client in enumerate(results["clients"])
            if not client.get("unseen") or client["id"] == adapted_id
        ]
        records = []
        for index in indices:
            record = SeenImages.load(simulated_folder(self.folder, index).path)
            if record is None:
                federation = self._read_federation(NO_RECORD)
                site_images = SiteImages.of_client(federation.images, federation.clients[index])
                record = SeenImages.of(site_images)
            records.append(record)
        return SeenImages.join(records)

    @property
    def _unseen_clients(self) -> list[int]:
        """The numbers of the simulated run's clients that were held out of training."""
        clients = self.run.results["clients"]
        return [index for index, client in enumerate(clients) if client.get("unseen")]

    def _read_federation(self, purpose: str) -> Federation:
        """Read the simulated run's clients' images, once. Any error begins with `purpose`."""
        from fednas.inference.replay import reload_simulation  # brings in Lightning, which is slow

        if self._federation is None:
            simulation = reload_simulation(self.run, self.data, self.trust, purpose)
            self._federation = simulation.federation
        return self._federation

    def _read_real_site(self, joined: JoinedStudy, purpose: str) -> SiteImages:
        """Read and split a real site's images as it did in the study, and refuse any others.

        Args:
            joined: The study's settings, and those that the site joined with.
            purpose: A sentence on what needs the images, with which any error begins.
        """
        from fednas.study.participant import Participant  # brings in Lightning, which is slow

        settings = [
            text for text in joined.rules.settings if text.lstrip("+").startswith("dataset")
        ]
        if self.data:
            root = os.path.abspath(os.path.expanduser(self.data))
            settings.append(f"dataset.root={literal(root)}")
        if not self.trust and any("_target_" in text for text in settings):
            raise FedNASError(f"{self.folder} reads its images with code of its own. Add --trust.")
        rules = joined.rules.model_copy(update={"settings": tuple(settings), "trust": self.trust})
        site = Participant("site", self.folder, rules, joined)
        try:
            with chdir(joined.working_folder if os.path.isdir(joined.working_folder) else "."):
                site.accept(joined.config)
        except FedNASError as error:
            moved = "If the data has moved, say where with --data PATH."
            raise FedNASError(f"{purpose} {error}\n{moved}") from None
        assert site.site_images is not None
        return site.site_images


def require_home(home: Home | None, source: Path, need: str) -> Home:
    """Return `home`, or refuse a model that has none.

    Args:
        source: The model's folder.
        need: What needs the model's images, such as "--int8 needs training images".
    """
    if home is None:
        raise FedNASError(
            f"{need}, and {source} has none. Give the folder of a simulated run, or the out= of a "
            "site's `fednas join`."
        )
    return home


def _is_model_place(relative_path: Path) -> bool:
    """Tell whether a path below a home is where one of its models or default exports lies."""
    return MODEL_PLACES.fullmatch(f"{relative_path.as_posix()}/") is not None
