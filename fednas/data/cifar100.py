"""Reads CIFAR-100 (Krizhevsky, 2009) with its fine labels, from its archive or image folders."""

from pathlib import Path

from fednas.data.cifar import Cifar, as_text, load_pickle
from fednas.data.listing.walk import is_hidden
from fednas.errors import FedNASError

CLASS_COUNT = 100


class Cifar100(Cifar):
    """The reader of `dataset=cifar100`."""

    title = "CIFAR-100"
    label_key = "fine_labels"

    def batch_files(self, root: Path) -> list[Path]:
        """List the official training file and test file below `root`, or none if absent."""
        for folder in (root, root / "cifar-100-python"):
            if (folder / "train").is_file():
                return [folder / "train", folder / "test"]
        return []

    def class_names(self, folder: Path) -> tuple[str, ...]:
        """Read the class names in label order, from `folder`'s train/ subfolders or meta file."""
        if (folder / "train").is_dir():
            subfolders = [path.name for path in (folder / "train").iterdir() if path.is_dir()]
            names = sorted(name for name in subfolders if not is_hidden(name))
        else:
            try:
                names = list(map(as_text, load_pickle(folder / "meta")["fine_label_names"]))
            except Exception as error:  # a damaged pickle can raise anything
                raise self.damaged_file_error(folder / "meta", error) from error
        if len(names) != CLASS_COUNT:
            raise FedNASError(
                f"{folder} has {len(names):,} classes, and CIFAR-100 has {CLASS_COUNT}. For other "
                "images, use dataset=folder."
            )
        return tuple(names)
