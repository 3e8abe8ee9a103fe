import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit import InputError, dense_sift, learn_codebook, sparse_encode
from leafkit.data.synthetic import draw_leaf, make_synthetic_catalog
from leafkit.features._kernels import lasso
from leafkit.features.sparse_coding import SparseCoder


def compute_objective(rows, atoms, codes, penalty=0.15):
    codes = codes.toarray().astype(float)
    return 0.5 * ((rows - codes @ atoms) ** 2).sum(axis=1) + penalty * abs(codes).sum(axis=1)


def make_unit_vectors(rng, *shape):
    rows = rng.normal(size=shape)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


@pytest.fixture(scope="module")
def descriptors():
    image = draw_leaf(make_synthetic_catalog()["path"][0], 512).grey
    return np.random.default_rng(0).permutation(dense_sift(image).descriptors)


def assert_optimal(rows, atoms, codes, penalty, atol):
    """Check the Karush-Kuhn-Tucker conditions of the lasso in float64."""
    codes = codes.toarray().astype(float)
    correlations = (rows - codes @ atoms) @ atoms.T
    assert abs(correlations).max() <= penalty + atol
    expected = penalty * np.sign(codes[codes != 0])
    np.testing.assert_allclose(correlations[codes != 0], expected, rtol=0, atol=atol)


@given(st.integers(1, 70), st.integers(1, 150), st.sampled_from([1e-4, 0.02, 0.15, 0.7]))
def test_sparse_encode_satisfies_optimality_conditions(length, n_atoms, penalty):
    rng = np.random.default_rng([length, n_atoms])
    rows, atoms = make_unit_vectors(rng, 9, length), make_unit_vectors(rng, n_atoms, length)
    assert_optimal(rows, atoms, sparse_encode(rows, atoms, penalty), penalty, atol=2e-5)


@pytest.mark.parametrize(
    "case", ["plain", "near duplicates", "unequal norms", "large coefficients", "large scale"]
)
def test_sparse_encode_leaves_no_int16_quantization_error(descriptors, case):
    rng, rows, penalty = np.random.default_rng(0), descriptors, 0.15
    atoms = learn_codebook(descriptors, 300, n_batches=5, random_state=0)
    if case == "near duplicates":  # they differ by less than one int16 step
        atoms = np.vstack([atoms, atoms + rng.normal(0, 1e-5, atoms.shape).astype(np.float32)])
    elif case == "unequal norms":
        atoms *= rng.uniform(0.05, 1, (len(atoms), 1)).astype(np.float32)
    elif case == "large coefficients":  # the first atom sets a range that the others overflow
        atoms[0], penalty = 4 * make_unit_vectors(rng, 1, 128), 0.1
    elif case == "large scale":
        rows, penalty = 255 * rows, 255 * penalty
    # Correlations from int16 alone would be wrong by about 1e-4 times the penalty.
    assert_optimal(rows, atoms, sparse_encode(rows, atoms, penalty), penalty, atol=2e-5 * penalty)


def test_sparse_coder_rarely_needs_the_exact_solver(descriptors, monkeypatch):
    coder = SparseCoder(learn_codebook(descriptors, 300, n_batches=5, random_state=0), 0.15)
    rows = descriptors[np.linalg.norm(descriptors, axis=1) > 0.5][:500]
    encode_rows, used_exact_solver = lasso.encode_rows, []

    def record_solver(X, indices, problem, workspace, *outputs):
        result = encode_rows(X, indices, problem, workspace, *outputs)
        used_exact_solver.append(workspace.lanes.any())  # only the exact solver writes `lanes`
        return result

    monkeypatch.setattr(lasso, "encode_rows", record_solver)
    for row in rows:
        coder.encode(row[None])
    assert len(used_exact_solver) == 500
    assert np.mean(used_exact_solver) < 0.05


def test_sparse_coder_is_exact_for_descriptors_above_max_norm():
    rng = np.random.default_rng(0)
    rows, atoms = 3 * make_unit_vectors(rng, 200, 4), make_unit_vectors(rng, 40, 4)
    assert_optimal(rows, atoms, SparseCoder(atoms, 0.15).encode(rows), 0.15, atol=2e-5)


def test_sparse_encode_result_does_not_depend_on_row_order(descriptors):
    atoms = learn_codebook(descriptors, 100, n_batches=3, random_state=0)
    forward, backward = (sparse_encode(descriptors[::step], atoms).toarray() for step in (1, -1))
    np.testing.assert_array_equal(forward, backward[::-1])


@pytest.mark.filterwarnings("error")
def test_sparse_encode_returns_empty_codes_for_zero_inputs():
    assert sparse_encode(np.zeros((2, 3)), np.eye(3)).nnz == 0
    assert sparse_encode(np.eye(3), np.zeros((2, 3))).nnz == 0


@pytest.mark.parametrize("case", ["plain", "duplicates", "zeros", "tiny penalty", "full support"])
def test_sparse_encode_objective_equals_spams_in_float64(descriptors, case):
    spams = pytest.importorskip("spams")
    rows, penalty = descriptors[:300].copy(), 0.15
    atoms = learn_codebook(descriptors[300:], 200, n_batches=5, random_state=0)
    if case == "zeros":
        rows[::3], atoms[::5] = 0, 0
    elif case == "tiny penalty":
        rows, penalty = rows[:40], 1e-4
    elif case == "full support":
        rng, penalty = np.random.default_rng(0), 1e-5
        rows, atoms = make_unit_vectors(rng, 40, 24), make_unit_vectors(rng, 100, 24)
    exact = spams.lasso(*(np.asfortranarray(a.T, float) for a in (rows, atoms)), lambda1=penalty).T
    best = compute_objective(rows, atoms, exact, penalty)
    if case == "duplicates":  # copies leave the optimum as it is, but SPAMS stops short on them
        atoms = np.vstack([atoms, atoms[:50], -atoms[50:80]])
    codes = sparse_encode(rows, atoms, penalty)
    gap = compute_objective(rows, atoms, codes, penalty) - best
    assert abs(gap).max() < 1e-5
    assert case != "full support" or np.diff(codes.indptr).max() == 24


def test_learn_codebook_objective_is_close_to_spams(descriptors):
    pytest.importorskip("spams")
    held_out, objectives = descriptors[:800], []
    for solver in ("leafkit", "spams"):
        atoms = learn_codebook(descriptors[800:], 64, n_batches=100, solver=solver, random_state=0)
        assert np.linalg.norm(atoms, axis=1).max() < 1 + 1e-5
        objectives.append(
            compute_objective(held_out, atoms, sparse_encode(held_out, atoms, solver=solver)).mean()
        )
    assert objectives[0] < 1.01 * objectives[1]


def test_learn_codebook_recovers_true_atoms_for_any_thread_count():
    rng = np.random.default_rng(0)
    true_atoms = make_unit_vectors(rng, 10, 32)
    rows = true_atoms[rng.integers(10, size=(3000, 2))].sum(axis=1)
    one, two = (learn_codebook(rows, 20, n_batches=80, random_state=0, n_jobs=n) for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    assert np.median(abs(true_atoms @ one.T).max(axis=1)) > 0.95


def test_input_errors_name_the_cause():
    rows = np.ones((3, 4))
    with pytest.raises(InputError, match="but atoms have 5"):
        sparse_encode(rows, np.ones((2, 5)))
    with pytest.raises(InputError, match="NaN"):
        sparse_encode(rows * np.nan, rows)
    with pytest.raises(InputError, match="blank or faint"):
        learn_codebook(rows / 100)


def test_learn_codebook_is_deterministic_with_parallel_gram_bands():
    rows = make_unit_vectors(np.random.default_rng(0), 2000, 32)
    settings = {"n_atoms": 401, "n_batches": 4, "random_state": 0}
    one, *others = (learn_codebook(rows, n_jobs=n, **settings) for n in (1, 2, 3))
    for other in others:
        np.testing.assert_array_equal(other, one)
