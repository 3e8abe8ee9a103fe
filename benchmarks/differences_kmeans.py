"""Time `fit_kmeans` and scikit-learn's `KMeans` on SIFT descriptors of Fifteen Scene.

python benchmarks/differences_kmeans.py

Both start from the same centres and run the same number of iterations on one thread.
"""

import time

import numpy as np
from common import DATA
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from leafkit import dense_sift, load_catalog, load_leaf
from leafkit.features.visual_words import fit_kmeans

POINT_COUNT = 80_000
#: Centres and iterations of a codebook, and of a class summary.
CASES = [(800, 8), (4000, 4)]


def load_descriptors():
    paths = load_catalog(DATA / "scenes")["path"].sample(80, random_state=0)
    leaves = [load_leaf(path, resolution=300, prepare=False) for path in paths]
    return np.vstack([dense_sift(leaf.grey, step=8).descriptors for leaf in leaves])[:POINT_COUNT]


def measure_cpu_seconds(function, *args, **kwargs):
    """Return the least CPU time of three calls."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        function(*args, **kwargs)
        seconds.append(time.process_time() - start)
    return min(seconds)


def main():
    points = load_descriptors()
    for centre_count, iterations in CASES:
        initial_centres = fit_kmeans(points, centre_count, iterations=0)[0]
        reference = KMeans(centre_count, init=initial_centres, n_init=1, max_iter=iterations, tol=0)
        with threadpool_limits(1):
            seconds = measure_cpu_seconds(fit_kmeans, points, centre_count, iterations=iterations)
            reference_seconds = measure_cpu_seconds(reference.fit, points)
        print(
            f"{len(points):,} points, {centre_count:,} centres, {iterations} iterations: "
            f"leafkit {seconds:.2f} s, scikit-learn {reference_seconds:.2f} s, "
            f"ratio {reference_seconds / seconds:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
