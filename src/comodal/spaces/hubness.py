"""Hub correction: nearest-neighbour normalisation (Chowdhury et al. 2024) against reference centroids."""

from dataclasses import dataclass

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.devices import CPU, Device

DEFAULT_SHARPNESS = 13.0
DEFAULT_STRENGTH = 0.85


@dataclass(frozen=True, eq=False)
class ReferenceCentroids:
    """A summary of one view's training vectors in the space, which represents that view's queries.

    Attributes:
        centroids: float32, shape (centroids, dim).
        weights: the fraction of the training vectors in each cluster, shape (centroids,).
        sharpness: the inverse temperature of the log-mean-exp.
        strength: the factor on the penalty.
    """

    centroids: np.ndarray
    weights: np.ndarray
    sharpness: float = DEFAULT_SHARPNESS
    strength: float = DEFAULT_STRENGTH

    def compute_penalties(self, gallery: DeviceArray, device: Device = CPU) -> DeviceArray:
        """Return what a search subtracts from the cosine of each unit vector in `gallery`, shape (n,).

        It is `strength` times the log-mean-exp of the vector's cosines to the centroids, so it is largest
        for items that are close to every query.
        """
        exponentials = device.xp.exp(gallery @ device.from_numpy(self.sharpness * self.centroids).T)
        return (self.strength / self.sharpness) * device.xp.log(
            exponentials @ device.from_numpy(self.weights)
        )
