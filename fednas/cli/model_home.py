"""The simulated run or the real site that a model comes from, and the images that it has there."""

import os
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fednas.config import literal
from fednas.errors import FedNASError
from fednas.inference.card import is_personalized, is_private
from fednas.inference.seen import SeenImages
from fednas.inference.site_images import SiteImages
from fednas.site.storage import COMMON, SITES, simulated_folder
from fednas.store.stored import RESULTS, StoredRun
from fednas.study.records import STUDY, JoinedStudy

# Where, below a run's or a site's folder, its models and their default exports lie.
MODEL_PLACES = (
    *("export", "export-int8", "export/client-*", COMMON, f"{COMMON}/export*"),
    *(f"{COMMON}/export/client-*", f"{SITES}/*", f"{SITES}/*/{COMMON}"),
)


@dataclass
class Home:
    folder: Path
    data: str | None  # where its dataset.root has moved to
    trust: bool

    @classmethod
    def of(cls, source: Path, data: str | None, trust: bool) -> Self | None:
        """Find it from the model's folder. A copied export and a real coordinator have none."""
        source = source.resolve().parent if source.is_file() else source.resolve()
        for folder in (source, *source.parents[:3]):
            below = source.relative_to(folder)
            fits = (below.match(x) and len(below.parts) == x.count("/") + 1 for x in MODEL_PLACES)
            if folder == source or any(fits):
                if (folder / STUDY).is_file():
                    return cls(folder, data, trust)
                if (folder / RESULTS).is_file():
                    is_simulated = StoredRun(folder).results.get("simulated") is not False
                    return cls(folder, data, trust) if is_simulated else None
        return None

    @cached_property
    def joined(self) -> JoinedStudy | None:
        """None for a simulation."""
        return JoinedStudy.of(self.folder) if (self.folder / STUDY).is_file() else None

    @cached_property
    def run(self) -> StoredRun:
        return StoredRun(self.folder)

    @property
    def is_private(self) -> bool:
        if self.joined:
            return self.joined.config.settings.get("privacy.name") == "dp"
        return is_private(self.run.results)

    def own_images(self, client: str | None, why: str) -> SiteImages:
        """Read again the images of that client's model, or of the global one.

        Args:
            why: A sentence on what needs them, for an error.
        """
        if self.joined:
            return self._of_site(self.joined, why)
        from fednas.inference.replay import dealt_again  # brings in Lightning, which takes seconds

        federation = dealt_again(self.run, self.data, self.trust, why).federation
        for member in federation.clients:
            if member.id == client:
                return SiteImages.of_client(federation.images, member)
        return SiteImages.of_all(federation, self._unseen)

    def seen_images(self, client: str | None) -> SeenImages:
        """Gather all images here that went into that client's model, or into the global one."""
        why = "The folder has no record of its training images."
        if self.joined:
            return SeenImages.load(self.folder) or SeenImages.of(self.own_images(client, why))
        # Other clients' images have trained it too, through the global model.
        clients, personalized = self.run.results["clients"], is_personalized(self.run.results)
        indices = [
            index
            for index, member in enumerate(clients)
            if index not in self._unseen or (personalized and member["id"] == client)
        ]
        records = [SeenImages.load(simulated_folder(self.folder, index).path) for index in indices]
        if all(records):
            return SeenImages.joined(list(filter(None, records)))
        from fednas.inference.replay import dealt_again

        federation = dealt_again(self.run, self.data, self.trust, why).federation
        owns = (SiteImages.of_client(federation.images, federation.clients[x]) for x in indices)
        return SeenImages.joined(list(map(SeenImages.of, owns)))

    @property
    def _unseen(self) -> list[int]:
        return [at for at, client in enumerate(self.run.results["clients"]) if client.get("unseen")]

    def _of_site(self, joined: JoinedStudy, why: str) -> SiteImages:
        """As it took part. It refuses images that are not those of the study."""
        from fednas.study.participant import Participant  # brings in Lightning

        rules, working_folder = joined.rules, joined.working_folder
        settings = [each for each in rules.settings if each.lstrip("+").startswith("dataset")]
        if self.data:
            root = os.path.abspath(os.path.expanduser(self.data))
            settings.append(f"dataset.root={literal(root)}")
        if not self.trust and any("_target_" in each for each in settings):
            raise FedNASError(f"{self.folder} reads its images with code of its own. Add --trust.")
        rules = rules.model_copy(update={"settings": tuple(settings), "trust": self.trust})
        site = Participant("site", self.folder, rules, joined)
        try:
            with chdir(working_folder if os.path.isdir(working_folder) else "."):
                site.accept(joined.config)
        except FedNASError as error:
            moved = "If the data has moved, say where with --data PATH."
            raise FedNASError(f"{why} {error}\n{moved}") from None
        assert site.site_images is not None
        return site.site_images


def require_home(home: Home | None, source: Path, need: str) -> Home:
    if home is None:
        raise FedNASError(
            f"{need}, and {source} has none. Give the folder of a simulated run, or the out= of a "
            "site's `fednas join`."
        )
    return home
