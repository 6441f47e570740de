"""CIFAR-10 (Krizhevsky, 2009), from its Python or binary batches, or from image folders."""

from pathlib import Path

from fednas.data.cifar import Cifar

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
SUBFOLDERS = ("", "cifar-10-batches-py", "cifar-10-batches-bin")


class Cifar10(Cifar):
    title = "CIFAR-10"
    label_key = "labels"
    quick_preset = "cifar10_global"

    def batch_files(self, root: Path) -> list[Path]:
        for subfolder in SUBFOLDERS:
            for suffix in ("", ".bin"):
                files = [root / subfolder / f"{batch}{suffix}" for batch in BATCHES]
                if any(file.is_file() for file in files):
                    return files
        return []

    def class_names(self, folder: Path) -> tuple[str, ...]:
        return CLASSES
