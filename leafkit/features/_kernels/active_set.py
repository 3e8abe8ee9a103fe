"""The active atoms of one lasso code, and the steps that add and remove them.

The coefficient of an entering atom increases while the active atoms remain optimal, as in Goldfarb
and Idnani (1983). An atom whose coefficient reaches zero is removed first, so the active atoms stay
linearly independent even if the codebook has duplicates. Their Gram matrix is kept as an explicit
float64 inverse, because its rank-one updates vectorise and triangular solves do not.

Throughout, `size` is the number of active atoms, and `x` is the first column of a SIMD vector.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from leafkit.features._kernels import simd
from leafkit.features._kernels.simd import inlined, load_vector, make_zero_vector, store_vector

LANES = 16  # also the number of candidate atoms
SIGN, COEFFICIENT, DIRECTION = range(3)  # the rows of ActiveSet.state
_MIN_SCHUR_COMPLEMENT, _MIN_MAGNITUDE = 1e-30, 1e-100  # prevent divisions by zero


class ActiveSet(NamedTuple):
    """The buffers of one code. `state` and `inverse` are zero past the active atoms.

    Attributes
    ----------
    indices : uint32 ndarray of shape (capacity + 1,)
        The indices of the active atoms. Unsigned ones skip numba's test for negative indices.
    state : padded float64 ndarray of shape (3, capacity + 1)
        For each active atom: its sign, its coefficient, and the rate at which its coefficient
        decreases as the entering atom's increases.
    inverse : padded float64 ndarray of shape (capacity + 1, capacity + 1)
        The inverse Gram matrix of the active atoms.
    candidate_gram : float64 ndarray of shape (capacity + 1, 16)
        The inner product of each active atom with each candidate.
    """

    indices: np.ndarray
    state: np.ndarray
    inverse: np.ndarray
    candidate_gram: np.ndarray


def allocate_active_set(capacity: int) -> ActiveSet:
    """Return an empty set for codes of at most `capacity` atoms."""
    shapes = (3, capacity + 1), (capacity + 1, capacity + 1), (capacity + 1, 0)
    matrices = (simd.allocate_padded(*shape, np.float64) for shape in shapes)
    return ActiveSet(np.zeros(capacity + 1, np.uint32), *matrices)


@inlined
def clear_active_set(active: ActiveSet, size: int) -> None:
    """Remove the first `size` atoms of `active`, which must have no others."""
    zeros = make_zero_vector(active.state, LANES)
    for x in range(0, size, LANES):
        for i in range(size):
            store_vector(active.inverse, (i, x), zeros)
        for row in range(DIRECTION + 1):
            store_vector(active.state, (row, x), zeros)


@inlined
def add_atom(
    active: ActiveSet,
    size: int,
    atom: int,
    lane: int,
    products: Any,
    residuals: Any,
    penalty: float,
) -> tuple[int, Any]:
    """Activate a candidate, and remove the atoms whose coefficients reach zero.

    Parameters
    ----------
    active : ActiveSet
        The set to update.
    size : int
        The number of active atoms.
    atom, lane : int
        The index of the entering atom in the codebook, and among the candidates.
    products, residuals : float64 SIMD vector of 16 lanes
        The inner product of each candidate with `atom`, and with the residual.
    penalty : float
        The L1 penalty.

    Returns
    -------
    size, residuals
        Their new values.
    """
    indices, state, inverse, candidate_gram = active
    correlation = simd.get_lane(residuals, lane)
    sign, violation, coefficient = math.copysign(1.0, correlation), abs(correlation) - penalty, 0.0
    while True:
        for x in range(0, size, LANES):
            direction = make_zero_vector(state, LANES)
            for i in range(size):
                direction += load_vector(inverse, (i, x), LANES) * candidate_gram[i, lane]
            store_vector(state, (DIRECTION, x), direction)
        projections = make_zero_vector(state, LANES)
        for i in range(size):
            projections += load_vector(candidate_gram, (i, 0), LANES) * state[DIRECTION, i]
        residual_rates = products - projections
        schur_complement = max(simd.get_lane(residual_rates, lane), _MIN_SCHUR_COMPLEMENT)
        step, leaving_index = violation / schur_complement, -1
        for x in range(0, size, LANES):  # ratio test: stop where a coefficient first reaches zero
            signs = load_vector(state, (SIGN, x), LANES)
            rates = load_vector(state, (DIRECTION, x), LANES) * signs * sign
            slack = load_vector(state, (COEFFICIENT, x), LANES) * signs
            slack = simd.maximum(slack, _MIN_MAGNITUDE)
            if simd.reduce_max(rates * step - slack) > 0:
                ratios = rates / slack
                max_ratio = simd.reduce_max(ratios)
                step, leaving_index = 1 / max_ratio, x + simd.find_lane(ratios, max_ratio)
        residuals -= residual_rates * (step * sign)
        for x in range(0, size, LANES):
            decrease = load_vector(state, (DIRECTION, x), LANES) * (step * sign)
            coefficients = load_vector(state, (COEFFICIENT, x), LANES) - decrease
            store_vector(state, (COEFFICIENT, x), coefficients)
        coefficient += step
        if not 0 <= leaving_index < size:
            break
        violation -= step * schur_complement
        size = _remove_atom(active, size, leaving_index)
    indices[size], state[DIRECTION, size] = atom, -1
    state[SIGN, size], state[COEFFICIENT, size] = sign, sign * coefficient
    store_vector(candidate_gram, (size, 0), products)
    _update_inverse(inverse, state, 1 / schur_complement, size + 1)
    return size + 1, residuals


@inlined
def _remove_atom(active: ActiveSet, size: int, index: int) -> int:
    """Replace the active atom at `index` with the last one. Return the new size."""
    indices, state, inverse, candidate_gram = active
    last = size - 1
    for x in range(0, size, LANES):
        store_vector(state, (DIRECTION, x), load_vector(inverse, (index, x), LANES))
    _update_inverse(inverse, state, -1 / inverse[index, index], size)
    for x in range(0, size, LANES):
        store_vector(inverse, (index, x), load_vector(inverse, (last, x), LANES))
        store_vector(inverse, (last, x), make_zero_vector(inverse, LANES))
    for row in range(last):
        inverse[row, index], inverse[row, last] = inverse[row, last], 0
    for row in range(DIRECTION + 1):
        state[row, index], state[row, last] = state[row, last], 0
    indices[index] = indices[last]
    store_vector(candidate_gram, (index, 0), load_vector(candidate_gram, (last, 0), LANES))
    return last


@inlined
def _update_inverse(inverse: np.ndarray, state: np.ndarray, factor: float, size: int) -> None:
    """Add `factor * outer(direction, direction)` to `inverse`."""
    for x in range(0, size, LANES):
        scaled = load_vector(state, (DIRECTION, x), LANES) * factor
        for i in range(size):
            row = load_vector(inverse, (i, x), LANES) + scaled * state[DIRECTION, i]
            store_vector(inverse, (i, x), row)
