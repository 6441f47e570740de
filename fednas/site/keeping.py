"""The two tasks that concern the files in a site's own folder.

A site stores its personal tensors there, such as its own head, and each model that it has scored.
A card is the JSON that describes a model, with its classes and its preprocessing.
"""

from typing import TYPE_CHECKING, Any, Literal

from fednas.options import CountOrZero
from fednas.site.messages import Answer, Arrays, Reference, Result, Task

if TYPE_CHECKING:
    from fednas.site.worker import Worker


class Receipt(Answer):
    """A site's answer on whether it has the files that a task named."""

    found: bool


class Check(Task):
    """A task that asks whether the site still has the personal tensors with those references."""

    answer = Receipt

    kind: Literal["check"] = "check"
    references: tuple[Reference, ...]

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Look for the tensors in the site's folder. The task has no payload, so no `arrays`."""
        folder = worker.holdings.folder(self.site)
        has_all = all(folder.has(self.stage, reference) for reference in self.references)
        return Receipt(found=has_all), {}


class Adopt(Task):
    """A task that makes the model that was scored in its round the site's final model."""

    answer = Receipt

    kind: Literal["adopt"] = "adopt"
    card: dict[str, Any] | None  # None where the site has no model of its own
    common_card: dict[str, Any] | None = None  # if the site keeps the common model too
    spare: CountOrZero | None = None  # a round whose model stays, as a longer run may select it

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Publish the stored weights with their cards, and answer whether they were there.

        The task has no payload, so `arrays` is empty.
        """
        folder = worker.holdings.folder(self.site)
        has_models = True
        if self.card:
            has_models = folder.adopt(self.stage, self.round, self.card, self.spare)
        if self.common_card:
            has_models &= folder.common.adopt(self.stage, self.round, self.common_card, self.spare)
        return Receipt(found=has_models), {}
