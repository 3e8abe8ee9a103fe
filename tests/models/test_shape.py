import cv2
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.svm import SVC

from leafkit.models.method import get_method
from leafkit.models.shape import CostSVM, OutlineEncoder, ShapeContextEncoder
from leafkit.preprocessing.pipeline import Leaf


def draw_star(corners, seed):
    """Return a randomly rotated and perturbed star with a noise texture."""
    rng = np.random.default_rng(seed)
    angle = np.arange(2 * corners) * np.pi / corners + rng.uniform(0, 7)
    radius = np.tile([55, 25], corners) * rng.uniform(0.9, 1.1, 2 * corners)
    points = 64 + radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    mask = cv2.fillPoly(np.zeros((128, 128), np.uint8), [points.astype(np.int32)], 1) > 0
    return Leaf(np.where(mask, rng.integers(0, 90, mask.shape), 255).astype(np.uint8), mask)


def test_cost_svm_scale_depends_only_on_training_costs():
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(30, 2)), 9 * rng.normal(size=(5, 2))
    costs, new = (np.linalg.norm(x[:, None] - train, axis=2) for x in (train, test))
    labels, scale = train[:, 0] > 0, costs.mean() / 2
    reference = SVC(kernel="precomputed", C=100).fit(np.exp(-costs / scale), labels)
    svm = clone(CostSVM()).fit(costs, labels)
    expected = reference.decision_function(np.exp(-new / scale))
    np.testing.assert_allclose(svm.decision_function(new), expected, atol=1e-6)
    np.testing.assert_allclose(svm.decision_function(new[:1]), expected[:1], atol=1e-6)


def test_cost_svm_scores_are_finite_for_zero_costs():
    svm = CostSVM().fit(np.zeros((4, 4)), list("aabb"))
    assert np.isfinite(svm.decision_function(np.zeros((1, 4)))).all()


def test_shape_context_method_classifies_rotated_stars():
    method, labels = get_method("shape-context"), np.repeat([3, 4, 5], 8)
    features = method.encoder.transform([draw_star(n, seed) for seed, n in enumerate(labels)])
    train, test = features[::2], features[1::2]
    svm = method.classifier.fit(method.compare(train, train), labels[::2])
    np.testing.assert_array_equal(svm.predict(method.compare(test, train)), labels[1::2])


@pytest.mark.parametrize(
    "encoder", [ShapeContextEncoder(), OutlineEncoder(16, n_descriptors=500, n_batches=5)]
)
def test_outline_encoders_ignore_interior_texture(encoder):
    leaf, other = draw_star(3, 0), draw_star(5, 1)
    textureless = Leaf(np.where(leaf.mask, 128, 255).astype(np.uint8), leaf.mask)
    features = encoder.fit([leaf, other]).transform([leaf, textureless, other])
    np.testing.assert_array_equal(features[0], features[1])
    assert np.linalg.norm(features[0] - features[2]) > 0.1
