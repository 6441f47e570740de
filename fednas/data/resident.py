"""Keeps clients' images on a GPU, so that a batch needs only row numbers copied to it.

A row is an image's index in the dataset's pixel file: uint8, images × channels × height × width.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fednas.data.splits import Client
from fednas.on_device import to_device


@dataclass(frozen=True)
class Resident:
    """One client's training images, held on the GPU."""

    rows: np.ndarray  # of the pixel file, in rising order
    pixels: Tensor  # the images of those rows

    def holds(self, rows: np.ndarray) -> bool:
        """Tell whether all of these rows of the pixel file are held here."""
        return bool(np.isin(rows, self.rows).all())

    def take(self, rows: np.ndarray) -> Tensor:
        """Gather the images at these rows of the pixel file, on the GPU. All must be held here."""
        return self.pixels[to_device(np.searchsorted(self.rows, rows), self.pixels.device)]


class Residents:
    """A cache of clients' training images on a GPU, with a limit on its memory.

    Clients take turns, so evicting one for another would gain nothing. The first to come stay.
    """

    def __init__(self, pixels: np.ndarray, device: torch.device, room: int) -> None:
        """Start an empty cache.

        Args:
            pixels: The dataset's pixel file, as an array.
            device: The GPU.
            room: How many bytes of its memory the cache may use.
        """
        self.pixels = pixels
        self._device = device
        self._free_bytes = room
        self._cached: dict[bytes, Resident] = {}

    def of(self, client: Client) -> Resident | None:
        """Return the client's training images on the GPU, or None if they do not fit.

        They are copied there on the first call.
        """
        rows = np.sort(client.train.rows)
        key = hashlib.sha256(rows.tobytes()).digest()
        needed_bytes = len(rows) * self.pixels[0].nbytes
        if key not in self._cached and 0 < needed_bytes <= self._free_bytes:
            self._cached[key] = Resident(rows, torch.from_numpy(self.pixels[rows]).to(self._device))
            self._free_bytes -= needed_bytes
        return self._cached.get(key)
