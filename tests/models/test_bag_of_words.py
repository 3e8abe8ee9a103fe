"""The two encoders and the saliency classifier, on stripes whose differences are known."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from leafkit._cache import list_entries
from leafkit.errors import InputError, UnsupportedError
from leafkit.features.differences import DifferenceModel
from leafkit.features.sift import dense_sift
from leafkit.models import bag_of_words
from leafkit.models.bag_of_words import (
    BagOfWordsEncoder,
    DifferenceEncoder,
    SaliencyClassifier,
    _compute_leave_one_out_loss,
)
from leafkit.preprocessing.pipeline import Leaf


def draw_stripes(angle, seed):
    """The top half is striped at an angle; the bottom half is the same noise for every class."""
    y, x = np.mgrid[:128, :96]
    rng = np.random.default_rng(seed)
    wave = np.sin(0.9 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6)) * (y < 64)
    return np.clip(128 + 90 * wave + rng.normal(0, 20, x.shape), 0, 255).astype(np.uint8)


def make_dataset(n_classes=2, seed=0):
    classes = np.repeat(np.arange(n_classes), 5)
    images = [draw_stripes(np.pi * k / n_classes, seed + i) for i, k in enumerate(classes)]
    return images, np.array(["ash", "elm", "oak"])[classes]


def test_transform_counts_nearest_words_with_hard_assignment():
    images, labels = make_dataset()
    encoder = BagOfWordsEncoder(12, assignment="hard", levels=2).fit(images, labels)
    descriptors, centers = dense_sift(images[0], step=8)
    words = np.linalg.norm(descriptors[:, None] - encoder.words_, axis=2).argmin(axis=1)
    top_right = (centers[:, 0] > 47) & (centers[:, 1] < 63)
    cells = encoder.transform(images[:1]).reshape(5, 12) * 2 * len(words)
    np.testing.assert_allclose(cells[0], np.bincount(words, minlength=12), atol=1e-3)
    np.testing.assert_allclose(cells[2], np.bincount(words[top_right], minlength=12), atol=1e-3)


def test_fit_chooses_width_that_separates_classes(monkeypatch):
    for widths in ((0.1, 100), (100, 0.1)):  # at 100, every histogram is flat
        monkeypatch.setattr(bag_of_words, "WIDTHS", widths)
        assert BagOfWordsEncoder(12).fit(*make_dataset()).width_ == 0.1
    assert BagOfWordsEncoder(12, width=0.3).fit(*make_dataset()).width_ == 0.3


def test_compute_leave_one_out_loss_matches_refitting():
    points, labels = np.random.default_rng(0).normal(size=(15, 4)), np.arange(15) % 3
    points[:, :3] += 2 * np.eye(3)[labels]
    scores = cross_val_predict(KernelRidge(0.01), points, np.eye(3)[labels], cv=LeaveOneOut())
    losses = [-log_softmax(t * scores, 1)[range(15), labels].mean() for t in np.arange(1, 64, 0.1)]
    assert _compute_leave_one_out_loss(points @ points.T, labels) == pytest.approx(
        min(losses), rel=0.01
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_select_descriptors_excludes_noise_unless_random(n_classes):
    images, labels = make_dataset(n_classes)
    descriptors = [dense_sift(image, step=8).descriptors for image in images]
    noise = {row.tobytes() for array in descriptors for row in array[-66:]}  # 40% of array image
    shares = {}
    for selection in ("model", "random"):
        encoder = DifferenceEncoder(n_centres=300, selection=selection)
        selected = np.concatenate(encoder.select_descriptors(descriptors, labels))
        assert encoder.selected_share_ == len(selected) / sum(map(len, descriptors))
        shares[selection] = np.mean([row.tobytes() in noise for row in selected])
    assert shares["model"] < 0.05 and 0.3 < shares["random"] < 0.5


def test_transform_is_invariant_to_n_jobs_and_state_round_trip(empty_cache):
    images, labels = make_dataset(3)
    encoder = DifferenceEncoder(12, n_centres=100).fit(images, labels)
    empty_cache()
    threaded = clone(encoder).set_params(n_jobs=2).fit(images, labels)
    restored = clone(encoder).set_fitted_state(threaded.get_fitted_state())
    np.testing.assert_array_equal(restored.transform(images), encoder.transform(images))


def test_fit_reuses_cached_steps_without_changing_words(empty_cache):
    images, labels = make_dataset()
    encoder = DifferenceEncoder(12, n_centres=100)
    empty_cache()
    encoder.fit(images, labels)
    assert len(list_entries()) == 5  # two summaries, one EM fit, two halves of the codebook
    encoder.set_params(assignment="hard").fit(images, labels)
    assert len(list_entries()) == 5
    cached_words = encoder.set_params(n_words=14, selection="random").fit(images, labels).words_
    assert len(list_entries()) == 7
    empty_cache()
    np.testing.assert_array_equal(clone(encoder).fit(images, labels).words_, cached_words)


def test_fit_exposes_difference_model_of_two_classes():
    encoder = DifferenceEncoder(12, n_centres=100).fit(*make_dataset())
    X, y = encoder.centres_, encoder.centre_labels_
    expected = DifferenceModel().fit(X, y)
    assert y.tolist() == ["ash"] * 100 + ["elm"] * 100
    np.testing.assert_allclose(encoder.u_, expected.u_, atol=1e-6)
    np.testing.assert_allclose(encoder.objective_, expected.objective_, rtol=1e-6)
    np.testing.assert_allclose(encoder.evidence_, expected.compute_evidence(X, y), atol=1e-4)


def test_saliency_classifier_predicts_unseen_images():
    images, labels = make_dataset()
    encoder = DifferenceEncoder(12, n_centres=200).fit(images, labels)
    classifier = SaliencyClassifier(12).fit(encoder.transform(images), labels)
    assert classifier.sign_ == 1  # the first half of the words is the first class's
    unseen, expected = make_dataset(seed=50)
    np.testing.assert_array_equal(classifier.predict(encoder.transform(unseen)), expected)


def test_saliency_classifier_compares_codebook_halves():
    histograms = np.array([[0.4, 0.3, 0.3, 0], [0.1, 0, 0.4, 0.5]])
    classifier = SaliencyClassifier(4).fit(histograms, ["oak", "ash"])
    np.testing.assert_allclose(classifier.decision_function(histograms), [[-0.4, 0.4], [0.8, -0.8]])
    with pytest.raises(InputError, match="pyramid of 3 words"):
        SaliencyClassifier(3).fit(histograms, ["oak", "ash"])
    with pytest.raises(UnsupportedError, match="two classes"):
        SaliencyClassifier(4).fit(np.eye(4), list("abcd"))


def test_fit_raises_when_no_descriptor_is_selected():
    with pytest.raises(UnsupportedError, match=r"no descriptor is discriminative.* 0\.5,"):
        DifferenceEncoder(4).fit([np.full((64, 64), 255, np.uint8)] * 4, ["ash", "elm"] * 2)


def test_fit_raises_with_too_few_descriptors():
    with pytest.raises(UnsupportedError, match=r"2000 words cannot .* 1650 distinct"):
        BagOfWordsEncoder(2000).fit(*make_dataset())
    with pytest.raises(UnsupportedError, match=r"of ash with u above 0\.9"):
        DifferenceEncoder(2000, n_centres=100).fit(*make_dataset())
    with pytest.raises(UnsupportedError, match="too small"):
        DifferenceEncoder().fit([np.zeros((9, 9), np.uint8)] * 2, ["ash", "elm"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_words", value) for value in (0, 2.5, "many")],
        ("assignment", "soft"),
        ("levels", 4),
        ("width", 0),
        ("n_centres", 10**6),
        ("threshold", 1),
        ("selection", "best"),
    ],
)
def test_fit_names_invalid_parameter(name, value):
    with pytest.raises(InputError, match=name):
        DifferenceEncoder(**{name: value}).fit(*make_dataset())


def test_encode_jointly_uses_each_encoders_own_words():
    images, labels = make_dataset()
    encoders = [BagOfWordsEncoder(12, random_state=seed).fit(images, labels) for seed in (0, 1)]
    rows = encoders[0].encode_jointly(Leaf(images[0]), encoders)
    np.testing.assert_array_equal(rows, [each.transform(images[:1])[0] for each in encoders])
    assert not np.allclose(*rows)
