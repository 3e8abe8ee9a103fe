"""SIFT, coding and codebook learning beside their fastest peers, one thread each.

OPENBLAS_CORETYPE=Haswell python benchmarks/core.py
"""

import warnings

import cv2
import numpy as np
import spams
from common import DATA, measure_best_time
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import leafkit

PENALTY = 0.15


def load_cleared_leaves() -> list[np.ndarray]:
    paths = sorted((DATA / "cleared").glob("*.[jJpPtT]*"))
    return [leafkit.load_leaf(path, resolution=1024, prepare=False).image for path in paths]


def load_descriptors() -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled descriptors of norm above the penalty: for training, and 20,000 held out."""
    rows = np.concatenate(
        [leafkit.dense_sift(image).descriptors for image in load_cleared_leaves()]
    )
    rows = np.random.default_rng(0).permutation(rows[np.linalg.norm(rows, axis=1) > PENALTY])
    return rows[20_000:], rows[:20_000]


def encode_with_spams(rows: np.ndarray, atoms: np.ndarray):
    return spams.lasso(rows.T, np.asfortranarray(atoms.T), lambda1=PENALTY, numThreads=1).T


def compute_objectives(rows: np.ndarray, atoms: np.ndarray, codes) -> np.ndarray:
    codes = codes.astype(float)
    squares = ((rows - codes @ atoms.astype(float)) ** 2).sum(axis=1)
    return 0.5 * squares + PENALTY * np.ravel(abs(codes).sum(axis=1))


def print_times(name: str, own_time: float, peer: str, peer_time: float, unit: str) -> None:
    ratio = peer_time / own_time
    print(f"{name} {own_time:.1f} {unit}, {peer} {peer_time:.1f} {unit}: {ratio:.1f}x")


def benchmark_sift() -> None:
    reference = np.load(DATA / "reference" / "dense_sift.npz")
    errors = leafkit.dense_sift(reference["image"]).descriptors - reference["descriptors"]
    print(f"dense_sift: largest error {abs(errors[reference['interior']]).max():.1e}")
    image = cv2.resize(load_cleared_leaves()[0], (700, 1024), interpolation=cv2.INTER_AREA)
    grey, peer = np.rint(image * 255).astype(np.uint8), cv2.SIFT_create()
    grid = [cv2.KeyPoint(x, y, 16 / 6, 0) for x, y in leafkit.dense_sift(image).centers]
    own_time = measure_best_time(lambda: leafkit.dense_sift(image), 10)
    peer_time = measure_best_time(lambda: peer.compute(grey, grid))
    print_times("dense_sift", own_time * 1e3, "OpenCV", peer_time * 1e3, "ms")


def benchmark_codebook(train: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Time both implementations, and return the atoms of SPAMS."""
    settings = {"K": 1024, "lambda1": PENALTY, "iter": 1000, "batchsize": 400, "numThreads": 1}
    codebooks = []
    leafkit.learn_codebook(train, n_batches=1)
    own_time = measure_best_time(
        lambda: codebooks.append(leafkit.learn_codebook(train, random_state=0)), 1
    )
    peer_time = measure_best_time(
        lambda: codebooks.append(spams.trainDL(train.T, verbose=False, **settings).T), 1
    )
    objectives = [
        compute_objectives(held_out, a, leafkit.sparse_encode(held_out, a)).mean()
        for a in codebooks
    ]
    print_times("learn_codebook", own_time, "spams.trainDL", peer_time, "s")
    own, peer = objectives
    print(f"held-out objective {own:.5f} against {peer:.5f}: {own / peer - 1:+.2%}")
    return codebooks[1]


def benchmark_coding(rows: np.ndarray, atoms: np.ndarray) -> None:
    exact = compute_objectives(
        rows, atoms, encode_with_spams(rows.astype(float), atoms.astype(float))
    )
    error = abs(compute_objectives(rows, atoms, leafkit.sparse_encode(rows, atoms)) - exact).max()
    calls = [lambda: leafkit.sparse_encode(rows, atoms), lambda: encode_with_spams(rows, atoms)]
    times = [[measure_best_time(call, 1) for call in calls] for _ in range(10)]
    own_time, peer_time = 1e6 / len(rows) * np.min(times, axis=0)
    print_times("sparse_encode", own_time, "spams.lasso", peer_time, "µs")
    print(f"largest difference from the objective of SPAMS in float64: {error:.1e}")
    for algorithm in ("lasso_lars", "lasso_cd"):
        options = {"algorithm": algorithm, "alpha": PENALTY}
        seconds = measure_best_time(
            lambda o=options: decomposition.sparse_encode(rows[:1000], atoms, **o), 1
        )
        print(f"scikit-learn, {algorithm}: {1e3 * seconds:.0f} µs")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        benchmark_sift()
        train, held_out = load_descriptors()
        benchmark_coding(held_out, benchmark_codebook(train, held_out))
