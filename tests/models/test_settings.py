import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from leafkit import InputError, KernelSVM, Method, SparseCodingEncoder, evaluate
from leafkit.models.method import METHODS, get_method, is_method_installed
from leafkit.study.evaluation import load_split_model


@pytest.mark.parametrize("name", [name for name in METHODS if is_method_installed(name)])
def test_replace_settings_accepts_every_listed_setting_as_text(name):
    method = get_method(name)
    settings = method.get_settings()
    texts = {key: str(value) for key, value in settings.items()}
    assert method.replace_settings(**texts).get_settings() == settings
    assert not {"n_jobs", "random_state", "kernel"} & settings.keys()
    exported = json.loads(json.dumps(method.export_settings()))
    assert exported["encoder"] | exported["classifier"] == settings


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bag-of-words", {"gamma": 2}, "no effect"),
        ("bag-of-words", {"assignment": "hard", "width": 0.1}, "no effect"),
        ("paper", {"classifier__gamma": 2}, "no effect"),
        ("paper", {"kernel": "rbf"}, "no effect"),
        ("shape-context", {"gamma": 2}, "no setting gamma; it has inner, C"),
        ("traits", {"penalty": 1}, "no setting penalty; it has alpha"),
        ("traits", {"alpha": 0}, "alpha must be positive"),
        ("paper", {"C": "-1"}, "C must be positive"),
        ("paper", {"C": "1,5"}, "C must be a number"),
        ("paper", {"gamma": 0}, "gamma must be positive"),
        ("paper", {"levels": 0}, "levels must be"),
        ("paper", {"levels": 2.5}, "levels must be"),
        ("paper", {"class_weight": "equal"}, "class_weight must be"),
        ("paper", {"C": 1, "classifier__C": 2}, "twice"),
    ],
)
def test_replace_settings_rejects_invalid_and_ineffective_values(name, settings, message):
    with pytest.raises(InputError, match=message):
        get_method(name).replace_settings(**settings)


def test_clashing_name_belongs_to_encoder_and_prefix_selects_classifier():
    method = Method("", SparseCodingEncoder(), SGDClassifier())
    changed = method.replace_settings(penalty="0.3", classifier__penalty="l1", alpha="1e-2")
    assert (changed.encoder.penalty, changed.classifier.penalty) == (0.3, "l1")
    assert changed.get_settings()["classifier__penalty"] == "l1"
    assert (changed.classifier.alpha, method.classifier.alpha) == (0.01, 0.0001)


def test_nested_settings_are_typed_and_exported():
    encoder = make_pipeline(SparseCodingEncoder(), PCA())
    method = Method("", encoder, RandomForestClassifier()).replace_settings(
        sparsecodingencoder__n_atoms="8", pca__n_components="3", max_features="log2"
    )
    exported = json.loads(json.dumps(method.export_settings()))
    assert exported["encoder"]["sparsecodingencoder__n_atoms"] == 8
    assert exported["encoder"]["pca__n_components"] == 3
    assert exported["classifier"]["max_features"] == "log2"
    assert encoder[0].n_atoms == 1024


def test_gamma_is_a_setting_only_of_a_kernel_that_reads_it():
    method = Method("", SparseCodingEncoder(), SVC(kernel="linear"))
    assert "gamma" not in method.get_settings()
    assert method.replace_settings(kernel="rbf", gamma=3).classifier.gamma == 3
    with pytest.raises(InputError, match="no effect"):
        method.replace_settings(gamma=3)


@pytest.mark.parametrize("method", ["paper", Method("", SparseCodingEncoder(), KernelSVM())])
def test_changed_settings_reach_scores_and_gradient(tree, small, method):
    result = evaluate(tree, method=method, repeats=1, jobs=1, C=0.5, gamma=3, levels=2, **small)
    model, (train, test) = load_split_model(result), result.plan.splits[0]
    leaves = [result.images.load_leaf(row) for row in test]
    features, taxon = model.encoder.transform(leaves), result.classes[0]
    assert features.shape[1] == 5 * small["n_atoms"]
    svm = SVC(C=0.5, gamma=3).fit(model.references, result.plan.labels[train] == taxon)
    np.testing.assert_allclose(result.scores[0][:, 0], svm.decision_function(features), atol=2e-3)
    differences = svm.support_vectors_ - features[0]
    kernel = np.exp(-3 * cdist(features[:1], svm.support_vectors_, "sqeuclidean"))[0]
    expected = 6 * (svm.dual_coef_[0] * kernel) @ differences
    np.testing.assert_allclose(model.compute_gradient(features[0], taxon), expected, atol=5e-3)
    assert model.compute_attribution(leaves[0], taxon).values.any()
    for name, each in zip(model.classes, model.compute_all_attributions(leaves[0]), strict=True):
        expected = model.compute_attribution(leaves[0], name).values
        np.testing.assert_allclose(each.values, expected, atol=1e-5)


def test_fewer_levels_give_the_coarsest_cells():
    images = list(np.random.default_rng(0).random((2, 48, 64)))
    encoder = SparseCodingEncoder(8, n_batches=2, levels=4).fit(images)
    coarse = encoder.transform(images)[:, : 5 * 8]
    expected = coarse / np.linalg.norm(coarse, axis=1, keepdims=True)
    np.testing.assert_allclose(encoder.set_params(levels=2).transform(images), expected, rtol=1e-5)
