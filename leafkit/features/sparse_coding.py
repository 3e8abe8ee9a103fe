"""Sparse coding: each descriptor as a linear combination of a few atoms from a codebook.

`sparse_encode` solves the lasso, `learn_codebook` is the online dictionary learning of Mairal et
al. (2009), and `render_atoms` visualises atoms with a paired dictionary (Vondrick et al. 2013).
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from leafkit._parallel import count_workers
from leafkit.errors import InputError
from leafkit.features._kernels import lasso, simd
from leafkit.features._kernels.simd import (
    add_product,
    allocate_padded,
    kernel,
    load_vector,
    store_vector,
)
from leafkit.features.sift import PATCH_SIZE

SOLVERS = ("leafkit", "spams")
MAX_ATOMS = 16_384  # the Gram matrix then takes 0.5 GB

_ATOM_BLOCK_SIZE = 12  # atoms whose gradients come from one matrix product
_ROW_PADDING = 5  # `add_product` accesses up to this many rows past the last
_EXPECTED_CODE_SIZE = 16  # atoms for each descriptor in the initial output buffers
# Float32 is accurate enough if the penalty is at least this fraction of the largest possible
# correlation, and that correlation is below the maximum.
_FLOAT32_MIN_RELATIVE_PENALTY, _FLOAT32_MAX_CORRELATION = 0.02, 10
# Below this fraction, too many codes from int16 inner products fail their verification.
_INT16_MIN_RELATIVE_PENALTY = 0.02
_INT16_NORM_SLACK = 1.01  # descriptors may exceed `max_norm` by this factor
_RECENCY_EXPONENT = 4  # batch t has the weight t to this power, as early codes used poor atoms
_UNUSED_ATOM_RESET_INTERVAL = 4_000  # in descriptors
_MAX_THREADS = 4  # a batch takes milliseconds, so more threads would mostly be idle
_PAIRED_ATOM_COUNT, _PAIRED_PENALTY = 512, 0.05  # the dictionary of `render_atoms`


def sparse_encode(
    descriptors: np.ndarray, atoms: np.ndarray, penalty: float = 0.15, *, solver: str = "leafkit"
) -> sparse.csr_array:
    """Find the code `a` of each descriptor `x` that minimises the lasso objective.

    The objective is `0.5 |x - a @ atoms|² + penalty |a|₁`.

    Parameters
    ----------
    descriptors : ndarray of shape (n_descriptors, n_features)
        The vectors to encode.
    atoms : ndarray of shape (n_atoms, n_features)
        The codebook.
    penalty : float
        The positive weight of the L1 norm. A larger one gives sparser codes.
    solver : {"leafkit", "spams"}
        Both find the same optimum. `"spams"` is the paper's, and needs the `spams` extra.

    Returns
    -------
    csr_array of shape (n_descriptors, n_atoms)
        The signed coefficients.

    Examples
    --------
    With orthonormal atoms, the lasso shrinks each coefficient by the penalty:

    >>> import numpy as np
    >>> from leafkit import sparse_encode
    >>> sparse_encode(np.array([[1.0, -0.5, 0.125]]), np.eye(3), penalty=0.25).toarray().tolist()
    [[0.75, -0.25, 0.0]]
    """
    descriptors, atoms = _check_matrix(descriptors, "descriptors"), _check_matrix(atoms, "atoms")
    if (length := descriptors.shape[1]) != atoms.shape[1]:
        raise InputError(f"descriptors have {length} columns, but atoms have {atoms.shape[1]}")
    _check_settings(len(atoms), penalty, solver)
    coder = SparseCoder(atoms, penalty, solver, _compute_max_norm(descriptors))
    return coder.encode(descriptors).sorted_indices()


def learn_codebook(
    descriptors: np.ndarray,
    n_atoms: int = 1024,
    *,
    penalty: float = 0.15,
    n_batches: int = 1000,
    batch_size: int = 400,
    solver: str = "leafkit",
    random_state: int | None = None,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Learn the atoms that minimise the lasso objective of `descriptors`.

    The atoms start as random descriptors. Each batch is encoded, its codes are added to running
    sums over all batches, and one pass of block coordinate descent updates the atoms (Mairal et
    al. 2009). The defaults are those of Wilf et al. (2016).

    Parameters
    ----------
    descriptors : ndarray of shape (n_descriptors, n_features)
        The training vectors.
    n_atoms : int
        The size of the codebook.
    penalty : float
        The L1 penalty, as in `sparse_encode`.
    n_batches, batch_size : int
        The number of updates, and the number of descriptors in each.
    solver : {"leafkit", "spams"}
        `"spams"` calls `spams.trainDL`.
    random_state : int, optional
        The seed of the initial atoms and of the batch order.
    n_jobs : int, optional
        The number of threads, which does not affect the result.

    Returns
    -------
    float32 ndarray of shape (n_atoms, n_features)
        Atoms of norm at most 1.

    Examples
    --------
    >>> import numpy as np
    >>> from leafkit import dense_sift, learn_codebook
    >>> descriptors = dense_sift(np.random.default_rng(0).random((64, 64))).descriptors
    >>> learn_codebook(descriptors, 8, n_batches=3, random_state=0).shape
    (8, 128)
    """
    descriptors = _check_matrix(descriptors, "descriptors")
    _check_settings(n_atoms, penalty, solver)
    if n_batches < 1 or batch_size < 1:
        raise InputError(f"{n_batches=} and {batch_size=} must both be at least 1")
    norms = np.sqrt(_compute_squared_norms(descriptors))
    informative_rows = np.flatnonzero(norms > penalty)
    if not len(informative_rows):
        raise InputError(f"no descriptor norm exceeds {penalty=}: the images are blank or faint")
    rng = np.random.default_rng(random_state)

    def sample_atoms(count: int) -> np.ndarray:
        rows = rng.choice(informative_rows, count, replace=count > len(informative_rows))
        return descriptors[rows] / norms[rows, None]

    order, initial_atoms = rng.permutation(len(descriptors)), sample_atoms(n_atoms)
    if solver == "spams":
        X, D = (np.asfortranarray(a.T, np.float32) for a in (descriptors[order], initial_atoms))
        options = {"lambda1": penalty, "iter": n_batches, "batchsize": batch_size, "numThreads": 1}
        return np.ascontiguousarray(_import_spams().trainDL(X, D=D, verbose=False, **options).T)

    coder = SparseCoder(initial_atoms, penalty, max_norm=float(norms.max()))
    length, allocate = descriptors.shape[1], partial(allocate_padded, dtype=coder.dtype)
    # The weighted sums of codes.T @ codes and of codes.T @ descriptors: A and B in the paper.
    sums = allocate(n_atoms + _ATOM_BLOCK_SIZE, n_atoms), allocate(n_atoms, length)
    batch, updates = allocate(batch_size, length), allocate(_ATOM_BLOCK_SIZE, length)
    thread_count = min(count_workers(n_jobs), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        map_function = partial(_map_with_calling_thread, pool)
        for step in range(1, n_batches + 1):
            rows = order.take(range((step - 1) * batch_size, step * batch_size), mode="wrap")
            chunks = np.array_split(descriptors[rows], thread_count)
            weight = (step / n_batches) ** _RECENCY_EXPONENT
            for chunk, codes in zip(chunks, map_function(coder.encode, chunks), strict=True):
                batch[: len(chunk), :length] = chunk
                _accumulate_sums((codes.indptr, codes.indices, codes.data), batch, weight, sums)
            _update_atoms(coder.padded_atoms, sums, updates, length)
            if step % -(-_UNUSED_ATOM_RESET_INTERVAL // batch_size) == 0 and step < n_batches:
                unused = np.flatnonzero(sums[0].diagonal()[:n_atoms] == 0)
                coder.atoms[unused] = sample_atoms(len(unused))
            coder.update_gram(map_function, thread_count)
    return coder.atoms.astype(np.float32)


class SparseCoder:
    """A codebook with its Gram matrix, for many calls from any number of threads.

    Unlike `sparse_encode`, it does not validate its inputs.

    Parameters
    ----------
    atoms : ndarray of shape (n_atoms, n_features)
        The codebook, which is copied.
    penalty : float
        As in `sparse_encode`.
    solver : {"leafkit", "spams"}
        As in `sparse_encode`.
    max_norm : float
        The largest norm of the descriptors to encode. If the penalty is tiny in comparison, codes
        have many nearly dependent atoms, and the coder uses float64 instead of float32.
    """

    def __init__(
        self, atoms: np.ndarray, penalty: float, solver: str = "leafkit", max_norm: float = 1
    ) -> None:
        self.penalty, self.solver, self.max_norm = float(penalty), solver, max_norm
        n_atoms, length = atoms.shape
        bound = max_norm * _compute_max_norm(atoms)  # of any correlation
        fits = _FLOAT32_MIN_RELATIVE_PENALTY * bound <= penalty and bound < _FLOAT32_MAX_CORRELATION
        self.dtype = np.dtype(np.float32 if fits else np.float64)
        self.tolerance = 1e-5 * penalty + 1e-11 * bound
        self.padded_atoms = allocate_padded(n_atoms + _ROW_PADDING, length, self.dtype)
        self.atoms = self.padded_atoms[:n_atoms, :length]
        self.atoms[:] = atoms
        self._is_quantized = _INT16_MIN_RELATIVE_PENALTY * bound <= penalty
        self._quantized_atoms = allocate_padded(n_atoms + _ROW_PADDING, length, np.int16)
        self._column_count = -(-n_atoms // lasso.TILE_SIZE) * lasso.TILE_SIZE
        self._atom_pairs = allocate_padded(-(-length // 2), self._column_count, np.int32)
        self._gram = allocate_padded(n_atoms, self._column_count, np.int16)
        self.update_gram()

    def update_gram(self, map_function: Callable = map, task_count: int = 1) -> None:
        """Recompute everything that depends on `atoms`, after they were modified in place.

        Parameters
        ----------
        map_function : callable
            Runs the tasks, with the signature of `map`.
        task_count : int
            The number of tasks among which the Gram matrix is divided.
        """
        n_atoms, length = self.atoms.shape
        self.max_atom_norm = _compute_max_norm(self.atoms)
        self._atom_unit = (self.max_atom_norm or 1) / lasso.INT16_SCALE
        self._quantized_atoms[:n_atoms, :length] = np.rint(self.atoms / self._atom_unit)
        pairs = self._quantized_atoms.view(np.int32)
        self._atom_pairs[:, :n_atoms] = pairs[:n_atoms, : len(self._atom_pairs)].T
        band_size = -(-n_atoms // task_count)

        def compute_band(top: int) -> None:
            products = allocate_padded(lasso.BLOCK_SIZE, self._column_count, np.int32)
            band = self._gram[top : top + band_size]
            lasso.compute_gram_rows(pairs[top:], self._atom_pairs, products, band)

        list(map_function(compute_band, range(0, n_atoms, band_size)))

    def encode(self, descriptors: np.ndarray) -> sparse.csr_array:
        """Compute sparse codes.

        Parameters
        ----------
        descriptors : ndarray of shape (n_descriptors, n_features)
            Finite float32 or float64 vectors.

        Returns
        -------
        csr_array of shape (n_descriptors, n_atoms)
            The column indices of each row are not sorted.
        """
        if self.solver == "spams" and len(descriptors):
            X, D = (np.asfortranarray(a.T, self.dtype) for a in (descriptors, self.atoms))
            codes = _import_spams().lasso(X, D, lambda1=self.penalty, numThreads=1)
            return sparse.csr_array(codes.T)
        descriptors = np.ascontiguousarray(descriptors)
        norms = np.sqrt(_compute_squared_norms(descriptors))
        # By the Cauchy-Schwarz inequality, the code of any other row is zero.
        rows = np.flatnonzero(norms * self.max_atom_norm > self.penalty)
        n_atoms, length = self.atoms.shape
        fits_int16 = norms.max(initial=0) <= _INT16_NORM_SLACK * self.max_norm
        problem = lasso.Problem(
            atoms=self.padded_atoms[:n_atoms],
            atom_pairs=self._atom_pairs,
            gram=self._gram,
            atom_unit=self._atom_unit,
            descriptor_unit=self.max_norm / lasso.INT16_SCALE,
            penalty=self.penalty,
            tolerance=self.tolerance,
            is_quantized=bool(self._is_quantized and fits_int16),
        )
        workspace = lasso.allocate_workspace(problem, length)
        sizes = np.zeros(len(descriptors) + 1, np.int64)  # 0, then the size of each code
        buffer_size = _EXPECTED_CODE_SIZE * len(rows) + lasso.BLOCK_SIZE * len(
            workspace.active.indices
        )
        indices, values, nnz = np.empty(buffer_size, np.int32), np.empty(buffer_size, self.dtype), 0
        while len(rows):
            outputs = sizes[1:], indices, values
            row_count, nnz = lasso.encode_rows(descriptors, rows, problem, workspace, outputs, nnz)
            if row_count < 0:
                message = f"lasso solver did not converge with penalty={self.penalty}"
                raise InputError(f"{message}; increase penalty")
            if len(rows := rows[row_count:]):  # the output buffers are full
                indices, values = (np.resize(a, 2 * len(a)) for a in (indices, values))
        indptr = np.cumsum(sizes, dtype=sparse.get_index_dtype(maxval=nnz))
        return sparse.csr_array((values[:nnz], indices[:nnz], indptr), (len(descriptors), n_atoms))


def extract_patches(image: np.ndarray, centers: np.ndarray, side: int = PATCH_SIZE) -> np.ndarray:
    """Crop a square around each centre, replicating the border outside the image.

    Parameters
    ----------
    image : ndarray of shape (height, width)
        The source of the pixels.
    centers : ndarray of shape (n_patches, 2)
        Coordinates x, y in pixels.
    side : int
        The side of a square, in pixels.

    Returns
    -------
    ndarray of shape (n_patches, side, side)
    """
    x, y = (np.rint(c[:, None] - (side - 1) / 2).astype(int) + np.arange(side) for c in centers.T)
    return image[y.clip(0, len(image) - 1)[:, :, None], x.clip(0, image.shape[1] - 1)[:, None]]


def render_atoms(
    atoms: np.ndarray, descriptors: np.ndarray, patches: np.ndarray, **options: Any
) -> np.ndarray:
    """Estimate, for each atom, the pixels of a patch that has the atom as its descriptor.

    A paired dictionary is learned on descriptors concatenated with their pixels. Each atom is
    encoded with the descriptor half, and reconstructed with the pixel half.

    Parameters
    ----------
    atoms : ndarray of shape (n_atoms, 128)
        The codebook.
    descriptors : ndarray of shape (n_patches, 128)
        The descriptors of `patches`.
    patches : ndarray of shape (n_patches, 16, 16)
        Example pixels.
    **options
        Passed to `learn_codebook`; by default `n_batches=100` and `random_state=0`.

    Returns
    -------
    ndarray of shape (n_atoms, 16, 16)
        Signed images with zero mean.
    """
    pixels = patches.reshape(len(patches), -1).astype(np.float32)
    pixels -= pixels.mean(axis=1, keepdims=True)
    pixels /= np.maximum(np.linalg.norm(pixels, axis=1, keepdims=True), 1e-6)
    pairs = np.hstack([descriptors, pixels]) * np.float32(0.5**0.5)
    options = {"n_batches": 100, "random_state": 0} | options
    paired_atoms = learn_codebook(pairs, _PAIRED_ATOM_COUNT, **options)
    descriptor_atoms, pixel_atoms = np.hsplit(paired_atoms, [descriptors.shape[1]])
    # The sign of an atom is arbitrary, but descriptors are non-negative.
    positive_atoms = np.where(atoms.sum(axis=1, keepdims=True) < 0, -atoms, atoms)
    codes = sparse_encode(positive_atoms, descriptor_atoms, _PAIRED_PENALTY)
    return (codes @ pixel_atoms).reshape(-1, *patches.shape[1:])


def _check_matrix(values: np.ndarray, name: str) -> np.ndarray:
    """Return a finite, contiguous matrix: float32 if `values` is float32, otherwise float64."""
    values = np.asarray(values)
    if values.ndim != 2 or not values.shape[1] or values.dtype.kind not in "fiub":
        raise InputError(f"{name} must be a 2-D numeric array; got {values.dtype} {values.shape}")
    if not np.isfinite(values).all():
        raise InputError(f"{name} contain NaN or infinite values")
    return np.require(values, np.float32 if values.dtype == np.float32 else np.float64, ["C", "W"])


def _check_settings(n_atoms: int, penalty: float, solver: str) -> None:
    if not 1 <= n_atoms <= MAX_ATOMS:
        raise InputError(f"n_atoms must be from 1 to {MAX_ATOMS:,}; got {n_atoms:,}")
    if not 0 < penalty < np.inf:
        raise InputError(f"penalty must be positive and finite; got {penalty}")
    if solver not in SOLVERS:
        raise InputError(f"solver must be one of {', '.join(SOLVERS)}; got {solver!r}")


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _compute_max_norm(rows: np.ndarray) -> float:
    return float(np.sqrt(_compute_squared_norms(rows).max(initial=0)))


def _import_spams() -> Any:
    try:
        import spams
    except ImportError as error:
        raise InputError('solver="spams" needs SPAMS: pip install spams-bin') from error
    return spams


def _map_with_calling_thread(pool: Executor, function: Callable, items: Sequence) -> Iterator:
    """Map the first item in this thread, since waking a worker costs as much as a short task."""
    other_results = pool.map(function, items[1:])
    yield function(items[0])
    yield from other_results


@kernel
def _accumulate_sums(csr: tuple, batch: np.ndarray, weight: float, sums: tuple) -> None:
    """Add `weight * codes.T @ codes` and `weight * codes.T @ batch` to `sums`."""
    indptr, atoms, values = csr
    code_products, targets = sums
    for row in range(len(indptr) - 1):
        for i in range(indptr[row], indptr[row + 1]):
            atom, value = atoms[i], weight * values[i]
            for j in range(indptr[row], indptr[row + 1]):
                code_products[atom, atoms[j]] += value * values[j]
            for x in range(0, batch.shape[1] - 16, 64):  # the last 16 columns are padding
                target = (
                    load_vector(targets, (atom, x), 64) + load_vector(batch, (row, x), 64) * value
                )
                store_vector(targets, (atom, x), target)


@kernel
def _update_atoms(atoms: np.ndarray, sums: tuple, updates: np.ndarray, length: int) -> None:
    """Run one pass of block coordinate descent: algorithm 2 of Mairal et al., in the same order.

    Row `i` of `updates` holds first `code_products[atom] @ atoms`, then the atom before it is
    projected onto the unit ball, and last the change of the atom.
    """
    code_products, targets = sums
    n_atoms = len(targets)
    for start in range(0, n_atoms, _ATOM_BLOCK_SIZE):
        count = min(_ATOM_BLOCK_SIZE, n_atoms - start)
        add_product(code_products[start:], atoms, updates, count, n_atoms, length, 0.0)
        for i in range(count):
            atom, squares = start + i, simd.make_zero_vector(atoms, 64)
            curvature = code_products[atom, atom]
            for x in range(0, length, 64):
                values = load_vector(atoms, (atom, x), 64)
                if curvature > 0:
                    residual = load_vector(targets, (atom, x), 64) - load_vector(
                        updates, (i, x), 64
                    )
                    for j in range(i):  # these atoms changed after the product above
                        residual -= (
                            load_vector(updates, (j, x), 64) * code_products[atom, start + j]
                        )
                    values += residual / curvature
                store_vector(updates, (i, x), values)
                squares += values * values
            scale = 1 / max(1, np.sqrt(simd.reduce_sum(squares)))
            for x in range(0, length, 64):
                values = load_vector(updates, (i, x), 64) * scale
                store_vector(updates, (i, x), values - load_vector(atoms, (atom, x), 64))
                store_vector(atoms, (atom, x), values)
