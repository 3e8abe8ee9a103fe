"""An attribution: the contribution of each square patch of an image to one taxon's score."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Attribution:
    """The data behind a heat map: square patches, which may overlap, with one value each.

    Attributes
    ----------
    centers : ndarray of shape (n_patches, 2)
        The centre of each patch as x, y, in pixels.
    size : float
        The side of every patch, in pixels.
    values : ndarray of shape (n_patches,)
        Positive where a patch raises the taxon's score, negative where it lowers it.
    shape : sequence of int
        The image's height and width.
    """

    centers: np.ndarray
    size: float
    values: np.ndarray
    shape: Sequence[int]

    def find_top_patches(self, count: int) -> np.ndarray:
        """Find the patches with the largest positive values.

        Parameters
        ----------
        count : int
            The maximum number of patches.

        Returns
        -------
        ndarray of int, shape (n_found,)
            Patch indices, in descending order of value.
        """
        order = np.argsort(-self.values, kind="stable")[:count]
        return order[self.values[order] > 0]

    def get_boxes(self) -> np.ndarray:
        """Return the bounding box of each patch, clipped to the image.

        Returns
        -------
        ndarray of int, shape (n_patches, 4)
            Left, top, right and bottom, as slice bounds.
        """
        edges = np.hstack([self.centers - self.size / 2, self.centers + self.size / 2]) + 0.5
        return np.clip(np.rint(edges), 0, [self.shape[1], self.shape[0]] * 2).astype(int)

    def make_patch_mask(self, patches: np.ndarray) -> np.ndarray:
        """Make a mask of the pixels that the given patches cover.

        Parameters
        ----------
        patches : ndarray of int, shape (n_selected,)
            Patch indices.

        Returns
        -------
        ndarray of bool, shape (height, width)
        """
        return self._sum_patches(np.bincount(patches, minlength=len(self.values))) > 0.5

    def compute_heatmap(self, *, smooth: bool = True) -> np.ndarray:
        """Distribute each patch's value uniformly over its pixels, and sum the patches.

        Parameters
        ----------
        smooth : bool
            Whether to apply a Gaussian blur whose sigma is a quarter of `size`.

        Returns
        -------
        ndarray of float32, shape (height, width)
        """
        heatmap = self._sum_patches(self.values / self.size**2).astype(np.float32)
        return cv2.GaussianBlur(heatmap, (0, 0), self.size / 4) if smooth else heatmap

    def _sum_patches(self, values: np.ndarray) -> np.ndarray:
        """Add each value to its patch's pixels, as the integral image of signed corner impulses."""
        left, top, right, bottom = self.get_boxes().T
        impulses = np.zeros((self.shape[0] + 1, self.shape[1] + 1))
        corners = np.array([top, top, bottom, bottom]), np.array([left, right, left, right])
        np.add.at(impulses, corners, np.outer([1, -1, -1, 1], values))
        return cv2.integral(impulses)[1:-1, 1:-1]


def make_grid_attribution(values: np.ndarray, shape: Sequence[int]) -> Attribution:
    """Make an attribution with one patch for each cell of a regular grid.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_columns)
    shape : sequence of int
        The height and width of the image that the grid covers.

    Returns
    -------
    Attribution
    """
    cell_size = np.divide(shape, values.shape)
    centers = (np.indices(values.shape).reshape(2, -1).T + 0.5) * cell_size - 0.5
    return Attribution(centers[:, ::-1], float(cell_size.max()), values.ravel(), shape)
