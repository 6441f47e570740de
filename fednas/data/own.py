"""What the readers of the user's own data share."""

from fednas.data.files.scale import Fit
from fednas.data.labels.class_names import RenameSetting
from fednas.data.reader import Reader


class OwnReader(Reader):
    """A reader whose classes the data names, in ways that may need mending."""

    rename: RenameSetting = None

    @property
    def fit(self) -> Fit:
        return "stretch" if self.own_rules else "crop"
