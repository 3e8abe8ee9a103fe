"""The lasso for one descriptor at a time, by an active-set method.

At the optimum, the absolute correlation of the residual with every active atom equals the
penalty, and with no other atom exceeds it. Starting from the zero code, the solver repeats:

1. Scan all atoms. In each of 16 interleaved groups, the inactive atom that correlates most with
   the residual becomes a candidate.
2. Activate the candidates that violate the optimality condition, the largest violator first.

Reading the Gram matrix dominates the cost, so the solver first runs on int16 inner products. One
Newton step on the unquantised atoms then corrects the coefficients, and the optimality conditions
are verified on those atoms. Under 1% of SIFT descriptors fail that check. They are solved again
with `is_exact`, which computes each inner product from the unquantised atoms.

Throughout, `size` is the number of active atoms, and `x` is the first column of a SIMD vector.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from leafkit.features._kernels import simd
from leafkit.features._kernels.active_set import (
    COEFFICIENT,
    DIRECTION,
    LANES,
    SIGN,
    ActiveSet,
    add_atom,
    allocate_active_set,
    clear_active_set,
)
from leafkit.features._kernels.simd import (
    allocate_padded,
    convert_vector,
    gather_vector,
    inlined,
    kernel,
    load_vector,
    make_zero_vector,
    store_vector,
)

BLOCK_SIZE = 48  # vectors that one matrix product correlates with the atoms
TILE_SIZE = 128  # atoms whose residual correlations a scan holds in registers
INT16_SCALE = 32_000  # the integer for a norm bound; it leaves 2% of the range spare

_INT16_LANES = 32  # one cache line
_OVERWRITE = np.int32(0)  # `beta` of `add_product`, which a literal 0 would compile twice
_MAX_SCANS_PER_ATOM = 50
# A candidate whose violation is below this fraction of the first one's waits for the next scan,
# which usually finds a better atom.
_MIN_RELATIVE_VIOLATION = 0.15
_CORRELATIONS, _COEFFICIENTS, _MAGNITUDES, _ATOM_INDICES = range(4)  # the rows of Workspace.scan
_DESCRIPTOR, _RESIDUAL, _PREVIOUS_RESIDUAL = range(3)  # the rows of Workspace.vectors

_shift_right = simd.make_lanewise(lambda builder, a, b: builder.ashr(a, b))


class Problem(NamedTuple):
    """A codebook and the constants of its lasso.

    Attributes
    ----------
    atoms : padded ndarray of shape (n_atoms, n_features)
        The codebook, in float32 or float64.
    atom_pairs : padded int32 ndarray of shape (n_features / 2, n_atoms)
        Its transpose in int16, with two features in each element.
    gram : padded int16 ndarray of shape (n_atoms, n_atoms)
        The inner products of the atoms. Its columns are padded to a multiple of `TILE_SIZE`.
    atom_unit, descriptor_unit : float
        The values that a quantised 1 represents in an atom, and in a descriptor.
    penalty, tolerance : float
        The L1 penalty, and the amount by which a residual correlation may exceed it.
    is_quantized : bool
        Whether to try int16 first. No descriptor's norm may then overflow int16.
    """

    atoms: np.ndarray
    atom_pairs: np.ndarray
    gram: np.ndarray
    atom_unit: float
    descriptor_unit: float
    penalty: float
    tolerance: float
    is_quantized: bool


class Workspace(NamedTuple):
    """The solver's buffers for one thread.

    Attributes
    ----------
    active : ActiveSet
        The current code.
    candidates : int32 ndarray of shape (16,)
        The indices of the candidate atoms.
    lanes : float64 ndarray of shape (16,)
        A SIMD vector whose lanes are written individually.
    scan : padded int16 ndarray of shape (4, n_atoms)
        The inputs and outputs of `_scan_quantized`.
    vectors : padded ndarray of shape (3, n_features)
        The descriptor, its residual, and the residual before the Newton step.
    block, block_pairs : padded ndarray with `BLOCK_SIZE` rows
        Quantised descriptors: as int16, and the same memory as int32.
    correlations : padded int32 ndarray of shape (BLOCK_SIZE, n_atoms)
        Their inner products with the quantised atoms.
    """

    active: ActiveSet
    candidates: np.ndarray
    lanes: np.ndarray
    scan: np.ndarray
    vectors: np.ndarray
    block: np.ndarray
    block_pairs: np.ndarray
    correlations: np.ndarray


def allocate_workspace(problem: Problem, length: int) -> Workspace:
    """Allocate the buffers of `encode_rows` for descriptors with `length` features."""
    column_count = problem.gram.shape[1] - _INT16_LANES
    scan = allocate_padded(4, column_count, np.int16)
    scan[_ATOM_INDICES] = np.arange(scan.shape[1])
    block = allocate_padded(BLOCK_SIZE, length, np.int16)
    return Workspace(
        active=allocate_active_set(min(len(problem.atoms), length + 1)),
        candidates=np.zeros(LANES, np.int32),
        lanes=np.zeros(LANES),
        scan=scan,
        vectors=allocate_padded(3, length, problem.atoms.dtype),
        block=block,
        block_pairs=block.view(np.int32),
        correlations=allocate_padded(BLOCK_SIZE, column_count, np.int32),
    )


@kernel
def compute_gram_rows(
    pairs: np.ndarray, atom_pairs: np.ndarray, products: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out`, some rows of `Problem.gram`, for the quantised atoms `pairs`.

    `pairs` is padded to a multiple of six rows, and `products` is like `Workspace.correlations`.
    """
    column_count = out.shape[1] - _INT16_LANES
    for top in range(0, len(out), BLOCK_SIZE):
        row_count = min(BLOCK_SIZE, len(out) - top)
        depth = len(atom_pairs)
        simd.add_product(
            pairs[top:], atom_pairs, products, row_count, depth, column_count, _OVERWRITE
        )
        for i in range(row_count):
            for x in range(0, column_count, _INT16_LANES):
                values = convert_vector(load_vector(products, (i, x), _INT16_LANES), np.float32)
                values *= 1 / INT16_SCALE
                store_vector(out, (top + i, x), convert_vector(values, np.int16))


@kernel
def encode_rows(
    X: np.ndarray,
    rows: np.ndarray,
    problem: Problem,
    workspace: Workspace,
    outputs: tuple,
    nnz: int,
) -> tuple[int, int]:
    """Append the sparse codes of `X[rows]` to `outputs`, until they are full.

    Parameters
    ----------
    X : ndarray of shape (n_descriptors, n_features)
        The descriptors.
    rows : int ndarray
        The indices of those to encode.
    problem : Problem
        The codebook.
    workspace : Workspace
        Buffers from `allocate_workspace`.
    outputs : tuple of ndarray
        The size of the code of each row of `X`, and the atoms and the coefficients of all codes.
    nnz : int
        The number of coefficients that `outputs` already holds.

    Returns
    -------
    row_count : int
        The number of rows encoded, or -1 if rounding errors prevented convergence.
    nnz : int
        Its new value.
    """
    sizes, indices, values = outputs
    active, vectors, correlations = workspace.active, workspace.vectors, workspace.correlations
    for start in range(0, len(rows), BLOCK_SIZE):
        if nnz + BLOCK_SIZE * (len(active.indices) - 1) > len(indices):
            return start, nnz
        block_rows = rows[start : start + BLOCK_SIZE]
        if problem.is_quantized:
            _correlate_block(X, block_rows, problem, workspace)
        for i, row in enumerate(block_rows):
            _load_descriptor(X[row], vectors[_DESCRIPTOR])
            is_exact = not problem.is_quantized
            while True:
                size = _solve_lasso(problem, correlations[i], is_exact, workspace)
                if is_exact or (size >= 0 and _refine_code(problem, size, workspace)):
                    break
                clear_active_set(active, len(active.indices))
                is_exact = True
            if size < 0:
                return -1, nnz
            for j in range(size):
                indices[nnz + j], values[nnz + j] = active.indices[j], active.state[COEFFICIENT, j]
            clear_active_set(active, size)
            sizes[row] = size
            nnz += size
    return len(rows), nnz


@inlined
def _load_descriptor(descriptor: np.ndarray, out: np.ndarray) -> None:
    """Copy `descriptor` to the start of `out`; slice assignment would allocate."""
    vector_end = len(descriptor) // LANES * LANES
    for x in range(0, vector_end, LANES):
        store_vector(
            out, (x,), convert_vector(load_vector(descriptor, (x,), LANES), out.dtype.type)
        )
    for x in range(vector_end, len(descriptor)):
        out[x] = descriptor[x]


@inlined
def _correlate_block(
    X: np.ndarray, rows: np.ndarray, problem: Problem, workspace: Workspace
) -> None:
    """Quantise `X[rows]`, and fill `workspace.correlations`."""
    descriptor, atom_pairs = workspace.vectors[_DESCRIPTOR], problem.atom_pairs
    for i, row in enumerate(rows):
        _load_descriptor(X[row], descriptor)
        for x in range(0, X.shape[1], _INT16_LANES):
            values = load_vector(descriptor, (x,), _INT16_LANES) * (1 / problem.descriptor_unit)
            store_vector(workspace.block, (i, x), convert_vector(values, np.int16))
    shape = len(rows), len(atom_pairs), len(problem.atoms)
    simd.add_product(workspace.block_pairs, atom_pairs, workspace.correlations, *shape, _OVERWRITE)


@inlined
def _solve_lasso(
    problem: Problem, correlations: np.ndarray, is_exact: bool, workspace: Workspace
) -> int:
    """Fill the empty `workspace.active`. Return its size, or -1 if the solver failed."""
    active, candidates, lanes, scan, vectors = workspace[:5]
    size, threshold = 0, problem.penalty + problem.tolerance
    for x in range(0, scan.shape[1] - _INT16_LANES, _INT16_LANES):
        high_halves = _shift_right(load_vector(correlations, (x,), _INT16_LANES), 16)
        store_vector(scan, (_CORRELATIONS, x), convert_vector(high_halves, np.int16))
    for _ in range(_MAX_SCANS_PER_ATOM * len(active.indices)):
        if is_exact:
            if not _scan_exact(problem.atoms, size, workspace) > threshold:
                return size
            residuals = _correlate_candidates(
                problem.atoms, vectors[_DESCRIPTOR], candidates, lanes
            )
        else:
            upper_bound = _scan_quantized(problem, size, workspace)
            if upper_bound == np.inf:
                return -1
            if not upper_bound > threshold:
                return size
            residuals = convert_vector(gather_vector(correlations, candidates, LANES), np.float64)
            residuals *= problem.atom_unit * problem.descriptor_unit
        for i in range(size):
            products = _gather_products(problem, active.indices[i], is_exact, candidates, lanes)
            store_vector(active.candidate_gram, (i, 0), products)
            residuals -= products * active.state[COEFFICIENT, i]
        max_magnitude = simd.reduce_max(abs(residuals))
        if not max_magnitude > threshold:
            return size
        cutoff = threshold + _MIN_RELATIVE_VIOLATION * (max_magnitude - threshold)
        for _ in range(2 * LANES):
            lane = np.uintp(simd.find_lane(abs(residuals), max_magnitude))
            atom = np.uint32(candidates[lane])
            products = _gather_products(problem, atom, is_exact, candidates, lanes)
            for x in range(0, problem.gram.shape[1] - _INT16_LANES, TILE_SIZE):  # for the next scan
                for offset in range(0, TILE_SIZE, _INT16_LANES):
                    simd.prefetch_line(problem.gram, (atom, x + offset))
            size, residuals = add_atom(
                active, size, atom, lane, products, residuals, problem.penalty
            )
            if size == len(active.indices):
                return -1
            max_magnitude = simd.reduce_max(abs(residuals))
            if not max_magnitude > cutoff:
                break
    return -1


@inlined
def _gather_products(
    problem: Problem, atom: int, is_exact: bool, candidates: np.ndarray, lanes: np.ndarray
) -> Any:
    """Return the inner products of `atom` with `candidates`, as a float64 SIMD vector."""
    if is_exact:
        return _correlate_candidates(problem.atoms, problem.atoms[atom], candidates, lanes)
    products = convert_vector(gather_vector(problem.gram[atom], candidates, LANES), np.float64)
    return products * (problem.atom_unit**2 * INT16_SCALE)


@inlined
def _scan_quantized(problem: Problem, size: int, workspace: Workspace) -> float:
    """Estimate the absolute residual correlations of inactive atoms, and select the candidates.

    Returns an upper bound on all of them, which is infinite if a coefficient overflows int16.
    """
    (indices, state, _, _), candidates, _, scan = workspace[:4]
    column_count = scan.shape[1] - _INT16_LANES
    for x in range(0, size, LANES):
        coefficients = load_vector(state, (COEFFICIENT, x), LANES)
        coefficients *= INT16_SCALE * problem.atom_unit / problem.descriptor_unit
        if not simd.reduce_max(abs(coefficients)) < 2**15 - 1:
            return np.inf
        store_vector(scan, (_COEFFICIENTS, x), convert_vector(coefficients, np.int16))
    for x in range(0, column_count, TILE_SIZE):
        # Each product below rounds down, by a half on average.
        residuals = load_vector(scan, (_CORRELATIONS, x), TILE_SIZE) - size // 2
        for i in range(size):
            row = load_vector(problem.gram, (indices[i], x), TILE_SIZE)
            residuals -= row * scan[_COEFFICIENTS, i]
        store_vector(scan, (_MAGNITUDES, x), abs(residuals))
    for i in range(size):
        scan[_MAGNITUDES, indices[i]] = 0
    maxima = atoms = make_zero_vector(scan, _INT16_LANES)
    for x in range(0, column_count, _INT16_LANES):
        magnitudes = load_vector(scan, (_MAGNITUDES, x), _INT16_LANES)
        new_atoms = load_vector(scan, (_ATOM_INDICES, x), _INT16_LANES)
        atoms = simd.select_greater(magnitudes, maxima, new_atoms, atoms)
        maxima = simd.maximum(magnitudes, maxima)
    (low, high), (low_atoms, high_atoms) = simd.split_vector(maxima), simd.split_vector(atoms)
    best_atoms = simd.select_greater(high, low, high_atoms, low_atoms)
    store_vector(candidates, (0,), convert_vector(best_atoms, np.int32))
    error = _compute_scan_error(problem, scan, size)
    return (simd.reduce_max(maxima) + error) * _get_scan_unit(problem)


@inlined
def _get_scan_unit(problem: Problem) -> float:
    """Return the correlation that a 1 represents in `_scan_quantized`."""
    return problem.atom_unit * problem.descriptor_unit * 2**16


@inlined
def _compute_scan_error(problem: Problem, scan: np.ndarray, size: int) -> float:
    """Return the largest possible error of the last `_scan_quantized`, in its unit.

    Rounding adds at most 1 for each active atom, and 2 for the descriptor. Quantising two vectors
    changes their product by at most `sqrt(n_features) / 2`, times the product's coefficient.
    """
    weight = INT16_SCALE
    for i in range(size):
        weight += abs(scan[_COEFFICIENTS, i])
    return size + 2 + math.sqrt(2 * len(problem.atom_pairs)) * weight / (2 * INT16_SCALE)


@inlined
def _scan_exact(atoms: np.ndarray, size: int, workspace: Workspace) -> float:
    """Select the candidates. Return the largest absolute residual correlation of any atom."""
    active, candidates, maxima, _, vectors = workspace[:5]
    _compute_residual(atoms, active, size, vectors, vectors[_RESIDUAL])
    store_vector(maxima, (0,), make_zero_vector(maxima, LANES))
    store_vector(candidates, (0,), make_zero_vector(candidates, LANES))
    for atom in range(len(atoms)):
        magnitude = abs(_compute_inner_product(atoms[atom], vectors[_RESIDUAL]))
        if magnitude > maxima[atom % LANES]:
            maxima[atom % LANES], candidates[atom % LANES] = magnitude, atom
    return simd.reduce_max(load_vector(maxima, (0,), LANES))


@inlined
def _refine_code(problem: Problem, size: int, workspace: Workspace) -> bool:
    """Correct the quantisation error of the coefficients. Return whether the code is optimal."""
    active, _, _, scan, vectors = workspace[:5]
    indices, state, inverse, _ = active
    atoms, penalty, tolerance = problem.atoms, problem.penalty, problem.tolerance
    previous, residual = vectors[_PREVIOUS_RESIDUAL], vectors[_RESIDUAL]
    _compute_residual(atoms, active, size, vectors, previous)
    for i in range(size):
        correlation = _compute_inner_product(atoms[indices[i]], previous)
        state[DIRECTION, i] = correlation - penalty * state[SIGN, i]
    for x in range(0, size, LANES):
        coefficients = load_vector(state, (COEFFICIENT, x), LANES)
        for i in range(size):
            coefficients += load_vector(inverse, (i, x), LANES) * state[DIRECTION, i]
        store_vector(state, (COEFFICIENT, x), coefficients)
    _compute_residual(atoms, active, size, vectors, residual)
    for i in range(size):
        error = _compute_inner_product(atoms[indices[i]], residual) - penalty * state[SIGN, i]
        if not (abs(error) < tolerance and state[COEFFICIENT, i] * state[SIGN, i] > 0):
            return False

    # The last scan clears most inactive atoms, allowing for its error and for the Newton step.
    for x in range(0, len(previous), LANES):
        change = load_vector(previous, (x,), LANES) - load_vector(residual, (x,), LANES)
        store_vector(previous, (x,), change)
    change_norm = math.sqrt(_compute_inner_product(previous, previous))
    cutoff = (penalty - change_norm * problem.atom_unit * INT16_SCALE) / _get_scan_unit(problem)
    cutoff -= _compute_scan_error(problem, scan, size)
    if not cutoff > size:  # padding columns have magnitudes below `size`
        return False
    for x in range(0, len(atoms), 64):
        mask = simd.find_greater(load_vector(scan, (_MAGNITUDES, x), 64), int(cutoff))
        while mask:
            atom = x + simd.count_trailing_zeros(mask)
            if not abs(_compute_inner_product(atoms[atom], residual)) <= penalty + tolerance:
                return False
            mask &= mask - 1
    return True


@inlined
def _compute_residual(
    atoms: np.ndarray, active: ActiveSet, size: int, vectors: np.ndarray, out: np.ndarray
) -> None:
    """Store the descriptor minus its reconstruction in `out`."""
    for x in range(0, len(out) - LANES, 64):
        residual = load_vector(vectors, (_DESCRIPTOR, x), 64)
        for i in range(size):
            atom = load_vector(atoms, (active.indices[i], x), 64)
            residual -= atom * active.state[COEFFICIENT, i]
        store_vector(out, (x,), residual)


@inlined
def _correlate_candidates(
    atoms: np.ndarray, vector: np.ndarray, candidates: np.ndarray, lanes: np.ndarray
) -> Any:
    """Return `atoms[candidates] @ vector` as a float64 SIMD vector, using the buffer `lanes`."""
    for lane in range(len(candidates)):
        lanes[lane] = _compute_inner_product(atoms[candidates[lane]], vector)
    return load_vector(lanes, (0,), LANES)


@inlined
def _compute_inner_product(a: np.ndarray, b: np.ndarray) -> float:
    """Return `a @ b` for two rows of padded matrices."""
    products = make_zero_vector(a, 64)
    for x in range(0, len(a) - LANES, 64):
        products += load_vector(a, (x,), 64) * load_vector(b, (x,), 64)
    return simd.reduce_sum(products)
