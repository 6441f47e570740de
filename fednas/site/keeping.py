"""The tasks that concern what a site keeps in its folder."""

from typing import TYPE_CHECKING, Any, Literal

from fednas.options import CountOrZero
from fednas.site.messages import Answer, Arrays, Reference, Result, Task

if TYPE_CHECKING:
    from fednas.site.worker import Worker


class Receipt(Answer):
    found: bool


class Check(Task):
    """Asks whether the site still has these personal tensors."""

    answer = Receipt

    kind: Literal["check"] = "check"
    references: tuple[Reference, ...]

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        folder = worker.holdings.folder(self.site)
        return Receipt(found=all(folder.has(self.stage, name) for name in self.references)), {}


class Adopt(Task):
    """Makes the model that was scored in that round the site's own, with this card."""

    answer = Receipt

    kind: Literal["adopt"] = "adopt"
    card: dict[str, Any] | None  # None where the site has no model of its own
    common_card: dict[str, Any] | None = None  # if the site keeps the common model too
    spare: CountOrZero | None = None  # a round that a longer run may select instead

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        folder = worker.holdings.folder(self.site)
        found = not self.card or folder.adopt(self.stage, self.round, self.card, self.spare)
        if self.common_card:
            found &= folder.common.adopt(self.stage, self.round, self.common_card, self.spare)
        return Receipt(found=found), {}
