import numpy as np
import pytest
from skimage.graph import MCP_Geometric, route_through_array

from leafkit.features.path_tree import build_path_tree, find_shortest_path


@pytest.mark.parametrize("shape", [(1, 9), (8, 1), (23, 17), (40, 55)])
def test_paths_match_scikit_image(shape):
    rng = np.random.default_rng(shape)
    costs = rng.uniform(0.01, 5, shape)
    start, end = rng.integers(shape, size=(2, 2))
    expected = route_through_array(costs, start, end)[0]
    np.testing.assert_array_equal(find_shortest_path(costs, start, end), expected)

    costs[rng.random(shape) < 0.4] = np.inf
    sources = rng.choice(costs.size, 3, replace=False)
    costs.flat[sources] = 1
    solver = MCP_Geometric(costs)
    totals, traceback = solver.find_costs(np.transpose(np.unravel_index(sources, shape)))
    tree = build_path_tree(costs, sources)
    np.testing.assert_array_equal(totals.flat[tree.pixels], np.sort(totals[np.isfinite(totals)]))
    pixels = tree.pixels[len(sources) :]
    steps = np.asarray(solver.offsets, int) @ [shape[1], 1]
    np.testing.assert_array_equal(tree.parents[pixels], pixels - steps[traceback.flat[pixels]])


def test_find_best_paths_crosses_only_gaps_that_later_gains_exceed():
    tree = build_path_tree(np.ones((1, 6)), np.array([0]))
    scores, successors = tree.find_best_paths(np.array([[0, 2, -1, 3, -5, 4]]))
    assert scores.tolist() == [4, 4, 2, 3, -1, 4]
    assert successors.tolist() == [1, 2, 3, -1, 5, -1]
