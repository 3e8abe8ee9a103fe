"""Functions and scikit-learn estimators in a `Method`, against the same fits done directly."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomTreesEmbedding
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from leafkit import InputError, Method, SparseCodingEncoder, evaluate, load_catalog, load_leaf
from leafkit._cache import list_entries
from leafkit.models.adapters import FunctionEncoder
from leafkit.models.classifiers import RBF, BalancedRidge
from leafkit.models.encoder import LeafSequence
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.chance import EXTERNAL_PERMUTATION_LIMIT
from leafkit.study.evaluation import load_split_model

OPTIONS = {"resolution": 48, "prepare": False, "min_images": 4, "repeats": 2, "jobs": 1}


def measure_leaf(leaf):
    return [leaf.image.mean(), leaf.image.std(), leaf.colour[..., 1].min()]


def load_leaves(result):
    return [result.images.load_leaf(row) for row in range(len(result.plan.labels))]


def test_random_forest_on_own_features(tree):
    def measure_blade(leaf):
        return [leaf.mask.mean(), leaf.mask.shape[1], leaf.colour[leaf.mask].std()]

    method = Method("forest", measure_blade, RandomForestClassifier(10))
    result = evaluate(tree, method=method, resolution=64, repeats=2, jobs=1)
    assert result.accuracy > 0.9 and result.chance == pytest.approx(1 / 3)
    assert result.to_dict()["encoder"]["function"] == "measure_blade"


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "classifier",
    [
        GaussianNB(),
        SVC(kernel="linear", decision_function_shape="ovo"),
        RandomForestClassifier(5, random_state=3),
        make_pipeline(StandardScaler(copy=False), RidgeClassifier()),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_predictions_equal_direct_fit(tree, classifier, class_count):
    catalog = load_catalog(tree)[: 12 * class_count]
    result = evaluate(catalog, method=Method("", measure_leaf, classifier), **OPTIONS)
    X, y = np.array(list(map(measure_leaf, load_leaves(result))), np.float32), result.plan.labels
    expected = [
        clone(classifier).fit(X[train], y[train]).predict(X[test])
        for train, test in result.plan.splits
    ]
    assert result.predictions["predicted"].tolist() == np.concatenate(expected).tolist()


def test_unseeded_estimators_follow_seed_and_not_jobs(tree):
    encoder = PCA(3, svd_solver="randomized", iterated_power=0, n_oversamples=1)
    method = Method("", encoder, make_pipeline(RandomForestClassifier(3)))
    first, second = (evaluate(tree, method=method, **OPTIONS | {"jobs": n}) for n in (1, 2))
    np.testing.assert_array_equal(np.vstack(first.scores), np.vstack(second.scores))
    other = evaluate(tree, method=method, seed=1, **OPTIONS)
    assert len({fit.classifier[0].random_state for fit in first.fits + other.fits}) == 4
    assert encoder.random_state is None and not hasattr(encoder, "components_")


def test_bare_transformer_is_fitted_to_training_pixels_only(tree):
    result = evaluate(tree, method=Method("", PCA(4), RidgeClassifier()), **OPTIONS)
    pixels = np.asarray(LeafSequence(load_leaves(result)))
    for fit, (train, _) in zip(result.fits, result.plan.splits, strict=True):
        np.testing.assert_allclose(fit.encoder.transformer_.mean_, pixels[train].mean(0), atol=1e-6)
    assert not load_split_model(result).explains


@pytest.mark.parametrize(
    "transformer",
    [
        SelectKBest(chi2, k=5),
        LinearDiscriminantAnalysis(),
        RandomTreesEmbedding(3, random_state=0),
        ColumnTransformer([("top", StandardScaler(), slice(0, 512))]),
    ],
    ids=lambda transformer: type(transformer).__name__,
)
def test_matrix_transformer_equals_direct_fit_to_pixels(transformer):
    images, labels = np.random.default_rng(0).integers(0, 256, (6, 32, 32), np.uint8), [0, 1] * 3
    pixels = images.reshape(6, -1) * np.float32(1 / 255)
    expected = sparse.csr_array(clone(transformer).fit(pixels, labels).transform(pixels)).toarray()
    actual = Method("", transformer, SVC()).encoder.fit_transform(images, labels)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_functions_are_steps_of_pipelines_and_unions():
    images = np.arange(3, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    scaled = make_pipeline(lambda leaf: leaf.grey.max(), StandardScaler(with_std=False))
    union = make_union(scaled, lambda leaf: leaf.grey.sum())
    actual = Method("", union, SVC()).encoder.fit_transform(images)
    assert actual.tolist() == [[-1, 0], [0, 16], [1, 32]]
    assert callable(scaled.steps[0][1])


def test_leaf_sequence_converts_to_centred_pixel_rows():
    expected = np.ones((32, 32))
    expected[:, 8:24] = 0
    np.testing.assert_array_equal(LeafSequence([np.zeros((64, 32))]), [expected.ravel()])


class LeafTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.labels_ = list(y)
        return self

    def transform(self, X):
        return [measure_leaf(leaf) for leaf in X]


@pytest.mark.parametrize(
    "transformer",
    [LeafTransformer(), FunctionTransformer(lambda X: np.array(list(map(measure_leaf, X))))],
)
def test_own_transformer_receives_leaves_in_colour(tree, transformer):
    results = [
        evaluate(tree, method=Method("", encoder, BalancedRidge()), **OPTIONS)
        for encoder in (transformer, measure_leaf)
    ]
    np.testing.assert_array_equal(*(np.vstack(result.scores) for result in results))


def test_encoder_in_union_equals_and_shares_cache_with_bare_encoder(tree):
    encoder = SparseCodingEncoder(8, n_batches=2)
    bare = evaluate(tree, method=Method("", encoder, BalancedRidge()), **OPTIONS)
    entries = {path for *_, path in list_entries()}
    union = make_union(encoder, FunctionEncoder(lambda leaf: leaf.image.mean(), colour=False))
    result = evaluate(tree, method=Method("", union, BalancedRidge()), **OPTIONS)
    assert {path for *_, path in list_entries()} == entries
    for repeat in range(2):
        expected, actual = (load_split_model(x, repeat).references for x in (bare, result))
        np.testing.assert_array_equal(actual[:, :-1], expected)


def test_pipeline_works_outside_evaluate():
    images = list(np.random.default_rng(0).random((4, 40, 40)))
    encoder = SparseCodingEncoder(8, n_batches=2)
    actual = make_pipeline(clone(encoder), StandardScaler()).fit_transform(images)
    np.testing.assert_allclose(
        actual, StandardScaler().fit_transform(encoder.fit_transform(images))
    )


def test_groups_reach_last_step_and_grouped_search():
    rng = np.random.default_rng(0)
    X, y, groups = rng.random((12, 3)), np.arange(12) % 2, np.array([0] * 6 + [1, 1, 2, 2, 3, 3])

    def fit(classifier):
        return Method("", len, classifier).fit_classifier(X, y, groups, 1)

    expected = BalancedRidge().fit(X, y, groups).coef_
    np.testing.assert_array_equal(fit(make_pipeline(BalancedRidge()))[0].coef_, expected)
    assert fit(GridSearchCV(SVC(), {"C": [1]}, cv=GroupKFold(4))).n_splits_ == 4


def test_changed_closure_changes_scores(tree):
    exponent = [1]
    method = Method("", lambda leaf: np.power(measure_leaf(leaf), exponent[0]), BalancedRidge())
    before = evaluate(tree, method=method, **OPTIONS).scores[0]
    exponent[0] = 3
    assert not np.allclose(evaluate(tree, method=method, **OPTIONS).scores[0], before)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, np.nan], "nan for feature 1"),
        ([np.inf, 1], "inf for feature 0"),
        ([1, 2, 3], "every image needs the same count"),
        ([1, [2, 3]], "vector of numbers"),
        (None, "vector of numbers"),
    ],
)
def test_invalid_feature_error_names_image(tree, value, message):
    path = load_catalog(tree)["path"][7]
    pixels = load_leaf(path, resolution=48, prepare=False).grey

    def encode(leaf: Leaf):
        return value if np.array_equal(leaf.grey, pixels) else [leaf.image.mean(), 1]

    method = Method("", FunctionEncoder(encode, colour=False), BalancedRidge())
    with pytest.raises(InputError, match=message) as caught:
        evaluate(tree, method=method, **OPTIONS)
    assert path in "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize(
    ("encoder", "classifier", "message"),
    [
        (PCA, SVC(), r"write PCA\(\)"),
        (PCA(), SVC, r"write SVC\(\)"),
        ("paper", SVC(), "encoder must be"),
        (PCA(), LinearRegression(), "decision_function or predict_proba"),
    ],
)
def test_method_rejects_unusable_components(encoder, classifier, message):
    with pytest.raises(InputError, match=message):
        Method("", encoder, classifier)


def test_chance_fits_external_classifier_a_bounded_number_of_times(tree):
    fit_sizes = []

    class CountingClassifier(GaussianNB):
        def fit(self, X, y):
            fit_sizes.append(len(X))
            return super().fit(X, y)

    method = Method("", measure_leaf, CountingClassifier())
    unbalanced = load_catalog(tree).drop(index=range(0, 12, 3))  # equal sizes need one permutation
    result = evaluate(unbalanced, method=method, **OPTIONS)
    assert len(fit_sizes) == EXTERNAL_PERMUTATION_LIMIT + OPTIONS["repeats"]
    assert result.chance == pytest.approx(1 / 3, abs=0.06)


def test_external_svm_on_kernel_has_no_heat_maps(tree):
    method = Method("", SparseCodingEncoder(8, n_batches=2), SVC(kernel="precomputed"), RBF())
    assert not load_split_model(evaluate(tree, method=method, **OPTIONS)).explains
