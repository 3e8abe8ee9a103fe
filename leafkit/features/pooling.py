"""Spatial pyramids: the grid cell of each patch, and max pooling of sparse codes in each cell."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from leafkit.features._kernels.simd import kernel


def compute_cell_indices(centers: np.ndarray, shape: Sequence[int], grid: int) -> np.ndarray:
    """Return the row-major index of the grid cell that contains each patch centre.

    Parameters
    ----------
    centers : ndarray of shape (n_patches, 2)
        Coordinates x, y in pixels. A centre on a cell boundary belongs to the later cell.
    shape : (height, width)
        The shape of the image.
    grid : int
        The number of cells along each side.

    Returns
    -------
    int ndarray of shape (n_patches,)
    """
    column, row = ((centers + 0.5) * grid / (shape[1], shape[0])).astype(np.intp).T
    return row * grid + column


def pool_maxima(
    codes: sparse.csr_array, centers: np.ndarray, shape: Sequence[int], levels: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Find the largest absolute coefficient of each atom in each cell of the pyramid.

    Parameters
    ----------
    codes : csr_array of shape (n_patches, n_atoms)
        The sparse code of each patch.
    centers : ndarray of shape (n_patches, 2)
        The coordinates x, y of each patch, in pixels.
    shape : (height, width)
        The shape of the image.
    levels : int
        The number of pyramid levels, with 1, 2, 4, ... cells along each side. Three give 21 cells.

    Returns
    -------
    maxima : float32 ndarray of shape (n_cells, n_atoms)
        The coarsest level comes first.
    patch_indices : int32 ndarray of shape (n_cells, n_atoms)
        The patch that has each maximum, or -1 where the cell does not use the atom.
    """
    grids = [2**level for level in range(levels)]
    offsets = np.cumsum([0, *np.square(grids)])
    cells = np.column_stack([compute_cell_indices(centers, shape, grid) for grid in grids])
    maxima = np.zeros((offsets[-1], codes.shape[1]), np.float32)
    patch_indices = np.full(maxima.shape, -1, np.int32)
    csr = codes.indptr, codes.indices, codes.data
    _update_maxima(csr, cells + offsets[:-1], maxima, patch_indices)
    return maxima, patch_indices


@kernel
def _update_maxima(csr: tuple, cells: np.ndarray, maxima: np.ndarray, argmax: np.ndarray) -> None:
    """Pool the codes `csr` into their `cells` (n_patches, n_levels)."""
    indptr, atoms, values = csr
    for patch in range(len(cells)):
        for cell in cells[patch]:
            for i in range(indptr[patch], indptr[patch + 1]):
                if abs(values[i]) > maxima[cell, atoms[i]]:
                    maxima[cell, atoms[i]], argmax[cell, atoms[i]] = abs(values[i]), patch
