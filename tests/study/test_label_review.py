import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leafkit import InputError, load_catalog, review_labels
from leafkit.study.label_review import compute_label_margins


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_compute_label_margins_is_positive_only_for_planted_errors(seed):
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(3), 20)
    features = 5 * np.eye(3)[truth].repeat(4, axis=1) + rng.normal(size=(60, 12))
    labels, planted = truth.copy(), rng.choice(60, 2, replace=False)
    labels[planted] = (truth[planted] + 1) % 3
    table = compute_label_margins(features, labels, np.arange(60))
    assert set(table["margin"].nlargest(2).index) == set(planted)
    assert table["suggestion"][planted].tolist() == truth[planted].tolist()


def test_review_labels_ranks_a_misfiled_image_first_beside_its_true_family(tree):
    catalog = load_catalog(tree)
    true_family = catalog.loc[0, "family"]
    catalog.loc[0, ["family", "order", "genus", "species"]] = catalog.iloc[-1]
    review = review_labels(catalog, method="traits", jobs=1)
    first = review.table.iloc[0]
    assert (first["path"], first["suggestion"]) == (catalog.loc[0, "path"], true_family)
    assert set(review.table.loc[review.neighbours[first.name], "label"]) == {true_family}


def test_review_labels_rejects_a_method_whose_encoder_learns(tree):
    with pytest.raises(InputError, match="not 'paper'"):
        review_labels(tree, method="paper")
