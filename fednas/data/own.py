"""The base class of the readers of the user's own data, as opposed to built-in benchmarks."""

from fednas.data.files.scale import Fit
from fednas.data.labels.class_names import RenameSetting
from fednas.data.reader import Reader


class OwnReader(Reader):
    """A reader that takes class names from the data, and lets the user rename or merge them."""

    rename: RenameSetting = None  # pairs of a class's old and new name

    @property
    def fit(self) -> Fit:
        """How an image gets the input's shape: stretched, or cropped under older reading rules."""
        return "stretch" if self.uses_own_data_rules else "crop"
