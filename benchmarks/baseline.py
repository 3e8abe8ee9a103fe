"""A reference implementation of the paper's method with NumPy, SPAMS and SVC, on every core.

python benchmarks/baseline.py CATALOG.csv    (with the columns path, family and split)
"""

import sys

import numpy as np
import pandas as pd
import spams
from joblib import Parallel, delayed
from PIL import Image
from scipy.ndimage import correlate1d
from sklearn.metrics import balanced_accuracy_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

GAUSSIAN = np.exp(-(np.arange(-2, 3) ** 2) / 1.28) / np.exp(-(np.arange(-2, 3) ** 2) / 1.28).sum()
DERIVATIVE = 2 * np.gradient(GAUSSIAN) / abs(np.gradient(GAUSSIAN)).sum()
CELL_WEIGHTS = np.maximum(0, 1 - abs(np.arange(16)[:, None] - np.arange(1.5, 16, 4)) / 4).astype(
    "f4"
)
ANGLES = (np.arange(8) * np.pi / 4).astype("f4")


def extract_windows(array, axis):
    view = np.lib.stride_tricks.sliding_window_view(array, 16, axis)
    return view.take(range((array.shape[axis] - 16) % 6 // 2, view.shape[axis], 6), axis)


def compute_sift(path):
    """Return the descriptors, and the cell of each in a 4 x 4 grid."""
    image = np.asarray(Image.open(path).convert("L"), "f4") / 255
    dy, dx = (
        correlate1d(
            correlate1d(image, DERIVATIVE, k, mode="nearest"), GAUSSIAN, 1 - k, mode="nearest"
        )
        for k in (0, 1)
    )
    magnitude = np.hypot(dx, dy)[..., None]
    cosine = (
        np.stack([dx, dy], -1) / (magnitude + 1e-9) @ np.array([np.cos(ANGLES), np.sin(ANGLES)])
    )
    cosine *= cosine > 0.1  # as leafkit does, to avoid slow denormals
    cube = cosine * cosine * cosine
    pooled = (
        extract_windows(extract_windows(cube * cube * cube * magnitude, 0) @ CELL_WEIGHTS, 1)
        @ CELL_WEIGHTS
    )
    rows = pooled.transpose(0, 1, 4, 3, 2).reshape(-1, 128)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    rows = np.minimum(rows / np.maximum(norms, 1), 0.2)
    rows /= np.where(norms >= 1, np.linalg.norm(rows, axis=1, keepdims=True), 1)
    y, x = ((extract_windows(np.arange(n), 0)[:, 8] * 4 // n) for n in image.shape)
    return rows, (4 * y[:, None] + x).ravel()


def sample_descriptors(path, count):
    rows = compute_sift(path)[0]
    return rows[np.random.default_rng(len(rows)).permutation(len(rows))[:count]]


def encode_image(path, atoms):
    rows, cells = compute_sift(path)
    is_nonzero = np.linalg.norm(rows, axis=1) > 0.15
    codes = spams.lasso(rows[is_nonzero].T, atoms, lambda1=0.15, numThreads=1).tocoo()
    fine = np.zeros((16, 1024), "f4")
    np.maximum.at(fine, (cells[is_nonzero][codes.col], codes.row), abs(codes.data))
    halves = fine.reshape(2, 2, 2, 2, -1).max(axis=(1, 3))
    feature = np.concatenate([fine.max(axis=0), halves.ravel(), fine.ravel()])
    return feature / np.linalg.norm(feature)


if __name__ == "__main__":
    table, parallel = pd.read_csv(sys.argv[1]), Parallel(-1)
    train = (table["split"] == "train").to_numpy()
    descriptors = parallel(
        delayed(sample_descriptors)(path, 200_000 // train.sum()) for path in table["path"][train]
    )
    descriptors = np.random.default_rng(0).permutation(np.vstack(descriptors))
    atoms = spams.trainDL(
        descriptors.T, K=1024, lambda1=0.15, iter=1000, batchsize=400, verbose=False
    )
    features = np.array(parallel(delayed(encode_image)(path, atoms) for path in table["path"]))
    kernel = rbf_kernel(features, features[train], gamma=1)
    svm = OneVsRestClassifier(SVC(C=100, kernel="precomputed"))
    predictions = svm.fit(kernel[train], table["family"][train]).predict(kernel[~train])
    print(f"accuracy {balanced_accuracy_score(table['family'][~train], predictions):.1%}")
