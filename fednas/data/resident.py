"""Clients' images that stay on a GPU, so that a batch sends row numbers and no pixels."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fednas.data.splits import Client
from fednas.on_device import sent


@dataclass(frozen=True)
class Resident:
    rows: np.ndarray  # of the pixel file, in rising order
    pixels: Tensor

    def holds(self, rows: np.ndarray) -> bool:
        return bool(np.isin(rows, self.rows).all())

    def take(self, rows: np.ndarray) -> Tensor:
        return self.pixels[sent(np.searchsorted(self.rows, rows), self.pixels.device)]


class Residents:
    """Of one pixel file. Clients take turns, so the first to come stay, and later ones do not."""

    def __init__(self, pixels: np.ndarray, device: torch.device, room: int) -> None:
        self.pixels, self._device, self._room = pixels, device, room  # in bytes
        self._kept: dict[bytes, Resident] = {}

    def of(self, client: Client) -> Resident | None:
        """Its training images, if they fit."""
        rows = np.sort(client.train.rows)
        key, size = hashlib.sha256(rows.tobytes()).digest(), len(rows) * self.pixels[0].nbytes
        if key not in self._kept and 0 < size <= self._room:
            self._kept[key] = Resident(rows, torch.from_numpy(self.pixels[rows]).to(self._device))
            self._room -= size
        return self._kept.get(key)
