"""The plots of a method's steps draw the values that they are given."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from leafkit import dense_sift
from leafkit.show.accuracy import plot_split
from leafkit.show.matrices import plot_class_matrix
from leafkit.show.sparse_coding import DESCRIPTOR_SIDE, render_descriptor


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_plot_class_matrix_sorts_values_with_their_classes():
    values = np.array([[0, 1], [2, 3], [4, 5]])
    ax = plot_class_matrix(values, "", ["b", "a", "b"], ["y", "x"])
    assert ax.images[0].get_array().tolist() == [[3, 2], [1, 0], [5, 4]]
    assert [(t.get_text(), t.get_position()[1]) for t in ax.get_yticklabels()] == [
        ("a", 0),
        ("b", 1.5),
    ]


def test_plot_split_separates_groups_and_sides():
    table = pd.DataFrame({"taxon": ["b", "a", "a", "a", "b"], "group": [3, 1, 0, 1, 2]})
    training, test = plot_split(table, np.array([0, 1, 3])).collections
    assert training.get_offsets().tolist() == [[4, 0], [5, 0], [4, 1]]
    assert test.get_offsets().tolist() == [[2, 0], [2, 1]]


def test_render_descriptor_draws_rays_from_light_to_dark():
    darker_to_the_right = np.tile(np.linspace(1, 0, 16), (16, 1))
    image = render_descriptor(dense_sift(darker_to_the_right).descriptors[0])
    cell = image[: DESCRIPTOR_SIDE // 4, : DESCRIPTOR_SIDE // 4, 0]
    assert np.nonzero(cell < 100)[1].mean() > 0.6 * len(cell)
