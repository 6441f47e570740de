"""Reads CIFAR-10 (Krizhevsky, 2009) from its Python or binary batch files, or image folders."""

from pathlib import Path

from fednas.data.cifar import Cifar

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
SUBFOLDERS = ("", "cifar-10-batches-py", "cifar-10-batches-bin")


class Cifar10(Cifar):
    """The reader of `dataset=cifar10`."""

    title = "CIFAR-10"
    label_key = "labels"
    quick_preset = "cifar10_global"

    def batch_files(self, root: Path) -> list[Path]:
        """List the six official batch files below `root`, test batch last, or none if absent."""
        for subfolder in SUBFOLDERS:
            for suffix in ("", ".bin"):
                files = [root / subfolder / f"{batch}{suffix}" for batch in BATCHES]
                if any(file.is_file() for file in files):
                    return files
        return []

    def class_names(self, folder: Path) -> tuple[str, ...]:
        """Return the ten fixed class names in label order. The data's `folder` is not needed."""
        return CLASSES
