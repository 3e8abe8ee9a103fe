"""`evaluate`, its `Result`, and the tables and calibration derived from it."""

import shutil
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import special, stats
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from leafkit import (
    InputError,
    KernelSVM,
    Method,
    SparseCodingEncoder,
    UnsupportedError,
    evaluate,
    load_catalog,
    paired_difference,
)
from leafkit.study import subsets
from leafkit.study.calibration import compute_calibration_error, compute_reliability_curve
from leafkit.study.comparison import Published, compare_results
from leafkit.study.evaluation import compute_split_key, load_split_model
from leafkit.study.folds import draw_folds
from leafkit.study.images import ImageSettings
from leafkit.study.splitting import SplitSettings, draw_split, plan_splits


@pytest.fixture(scope="module")
def result_150(small):
    return evaluate("synthetic:150", repeats=3, **small | {"min_images": 10})


def test_evaluate_metrics_equal_scikit_learn(result_150):
    splits = [rows for _, rows in result_150.predictions.groupby("repeat")]
    scores = [balanced_accuracy_score(rows["actual"], rows["predicted"]) for rows in splits]
    assert (result_150.accuracy, result_150.accuracy_sd) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )
    expected = confusion_matrix(splits[1]["actual"], splits[1]["predicted"], normalize="true")
    np.testing.assert_allclose(result_150.confusion_matrix(1), expected)


def test_evaluate_chance_is_within_one_point_of_inverse_class_count(result_150):
    assert result_150.chance == pytest.approx(1 / len(result_150.classes), abs=0.01)


def test_paired_difference_interval_equals_scipy(result_150, small):
    other = evaluate("synthetic:150", repeats=3, **small | {"min_images": 10, "n_atoms": 6})
    interval = stats.ttest_rel(
        result_150.splits["accuracy"], other.splits["accuracy"]
    ).confidence_interval()
    assert paired_difference(result_150, other)[1:] == pytest.approx(tuple(interval))
    with pytest.raises(InputError, match="same splits"):
        paired_difference(
            result_150, evaluate("synthetic:150", repeats=1, **small | {"min_images": 10})
        )


def test_evaluate_learns_true_labels_but_not_permuted_labels(tree, small):
    catalog = load_catalog(tree)
    assert evaluate(catalog, repeats=2, **small).accuracy > 0.9
    scores = []
    for seed in range(8):
        shuffled = catalog.assign(label=np.random.default_rng(seed).permutation(catalog["family"]))
        scores.append(evaluate(shuffled, rank="label", repeats=1, **small).accuracy)
    assert np.mean(scores) == pytest.approx(1 / 3, abs=0.12)


def test_evaluate_is_independent_of_jobs_and_row_order(tree, small, empty_cache):
    scores = []
    for jobs, step, seed in ((1, 1, 0), (3, -1, 0), (1, 1, 1)):
        empty_cache()
        scores.append(
            evaluate(load_catalog(tree)[::step], jobs=jobs, seed=seed, repeats=2, **small).scores
        )
    np.testing.assert_array_equal(scores[0], scores[1])
    assert not np.array_equal(scores[0], scores[2])


def test_evaluate_fits_codebook_to_training_images_only(tree, small, empty_cache, monkeypatch):
    seen, sample = set(), SparseCodingEncoder.sample

    def record_sample(self, leaf, n_images):
        seen.add(leaf.grey.tobytes())
        return sample(self, leaf, n_images)

    empty_cache()
    monkeypatch.setattr(SparseCodingEncoder, "sample", record_sample)
    result = evaluate(tree, repeats=1, **small)
    assert seen == {
        result.images.load_leaf(row).grey.tobytes() for row in result.plan.splits[0].train
    }


@pytest.mark.parametrize(
    ("rank", "unit", "column"),
    [("family", None, "species"), ("family", "genus", "genus"), ("order", "family", "family")],
)
def test_plan_splits_keeps_test_groups_out_of_training(rank, unit, column):
    settings = SplitSettings(rank, min_images=12, repeats=5, keep_together=unit)
    plan = plan_splits(load_catalog("synthetic"), settings, ImageSettings(96, prepare=False))
    names = plan.images.catalog[column]
    for train, test in plan.splits:
        assert not set(names[train]) & set(names[test])
        assert set(plan.labels[train]) == set(plan.labels[test]) == set(plan.labels)


def test_evaluate_keeps_test_collection_out_of_training(small):
    leaves = subsets.orders_in_collections(load_catalog("synthetic"), 15)
    scenario = subsets.make_collection_scenarios(leaves)["Plates to Slides"]
    result = evaluate(scenario, rank="order", keep_together="specimen", repeats=1, **small)
    sides = [set(result.images.catalog["collection"][rows]) for rows in result.plan.splits[0]]
    assert sides == [{"Plates"}, {"Slides"}]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), min_size=2, max_size=25))
def test_draw_split_and_draw_folds_keep_groups_whole(groups):
    classes, sizes = np.transpose(groups)
    labels, members = np.repeat(classes, sizes), np.repeat(range(len(sizes)), sizes)
    train, test = draw_split(labels, members, 0.5, [0])
    assert sorted([*train, *test]) == list(range(len(labels)))
    assert not set(members[train]) & set(members[test])
    for is_held_out in draw_folds(labels, members, 0):
        assert not set(members[is_held_out]) & set(members[~is_held_out])
        assert set(labels[~is_held_out]) == set(labels)


def test_evaluate_groups_duplicates_and_reports_exclusions(tree, small, tmp_path):
    root = shutil.copytree(tree, tmp_path / "tree")
    for path in list(root.glob("Rosaceae/*/0.png")):
        shutil.copy(path, path.with_name("copy.png"))
    (root / "Fagaceae/Quercus alba/cut.png").write_bytes(path.read_bytes()[:300])
    result = evaluate(root, keep_together="specimen", repeats=4, **small)
    contents = result.images.catalog["content"]
    assert all(not set(contents[a]) & set(contents[b]) for a, b in result.plan.splits)
    assert "cut.png: truncated" in repr(result)
    catalog = load_catalog(root)
    catalog = catalog[(catalog["family"] != "Salicaceae") | (catalog["species"] == "Salix alba")]
    left_out = evaluate(catalog, repeats=1, **small | {"min_images": 3}).classes_left_out
    assert "one species" in left_out["Salicaceae"]
    with pytest.raises(UnsupportedError, match="at least 50 images"):
        evaluate(root, min_images=50)


def test_evaluate_detects_edited_image(tree, small, tmp_path, empty_cache):
    root = shutil.copytree(tree, tmp_path / "tree")
    before = evaluate(root, repeats=1, **small)
    Image.open(path := before.predictions["path"][0]).rotate(90, fillcolor=255).save(path)
    after = evaluate(root, repeats=1, **small)
    empty_cache()
    np.testing.assert_array_equal(after.scores, evaluate(root, repeats=1, **small).scores)
    assert not np.array_equal(after.scores, before.scores)


class UserClassifier(RidgeClassifier):
    """Defined outside leafkit, and so uncacheable."""


def reject_fit(*args, **kwargs):
    pytest.fail("an estimator was fitted again")


@pytest.mark.parametrize("cache_state", ["cold", "warm", "disabled"])
@pytest.mark.parametrize(
    "method",
    [
        "paper",
        Method("rbf", SparseCodingEncoder(), KernelSVM()),
        Method("scikit-learn", SparseCodingEncoder(), RidgeClassifier()),
        Method("user", SparseCodingEncoder(), UserClassifier()),
    ],
    ids=lambda method: getattr(method, "name", method),
)
def test_load_split_model_reproduces_scores_without_fitting(
    tree, small, empty_cache, monkeypatch, method, cache_state
):
    options = small | {"method": method, "repeats": 2, "resolution": 48, "jobs": 1}
    empty_cache()
    if cache_state == "disabled":
        monkeypatch.setenv("LEAFKIT_CACHE_GB", "0")
    result = evaluate(tree, **options)
    if cache_state == "warm":
        result = evaluate(tree, **options)
    assert not any(hasattr(fit.classifier, "references_") for fit in result.fits)
    monkeypatch.setattr(SparseCodingEncoder, "learn", reject_fit)
    monkeypatch.setattr(Method, "fit_classifier", reject_fit)
    for repeat, split in enumerate(result.plan.splits):
        model = load_split_model(result, repeat)
        features = model.encoder.transform([result.images.load_leaf(row) for row in split.test])
        np.testing.assert_allclose(model.compute_scores(features), result.scores[repeat], atol=1e-4)
        assert model.classes == result.classes


def test_compute_split_key_is_stable_and_distinguishes_splits(result_150, small):
    rerun = evaluate("synthetic:150", repeats=3, **small | {"min_images": 10})
    keys = [compute_split_key(result_150, repeat) for repeat in range(3)]
    assert keys == [compute_split_key(rerun, repeat) for repeat in range(3)]
    assert len(set(keys)) == 3
    with pytest.raises(FrozenInstanceError):
        rerun.accuracy = 1


def test_compare_results_pairs_only_shared_splits(result_150, small):
    options = small | {"min_images": 10, "repeats": 3}
    other = evaluate("synthetic:150", **options | {"n_atoms": 6})
    unpaired = evaluate("synthetic:150", **options | {"repeats": 1})
    results = {("a", 1): result_150, ("b", 1): other, ("b", 2): unpaired}
    table = compare_results(results, {("b", 1): Published(70, 2)}, ["name", "size"])
    test = stats.ttest_rel(100 * other.splits["accuracy"], 100 * result_150.splits["accuracy"])
    assert table.index.names == ["name", "size"]
    assert table.loc[("b", 1), ["low", "high"]].tolist() == pytest.approx(
        list(test.confidence_interval())
    )
    expected_gain = 100 * (other.accuracy - result_150.accuracy)
    np.testing.assert_allclose(table["gain"], [0, expected_gain, np.nan])
    np.testing.assert_allclose(table["published_accuracy"], [np.nan, 70, np.nan])
    np.testing.assert_allclose(table["accuracy"], [100 * r.accuracy for r in results.values()])
    assert compare_results({}, index_names=["name", "size"]).empty


def test_compute_reliability_curve_equals_direct_binning(result_150, monkeypatch):
    monkeypatch.setattr("leafkit.study.held_out.fit_temperature", lambda *args: 0.3)
    confidence = special.softmax(np.concatenate(result_150.scores) / 0.3, axis=1).max(axis=1)
    is_correct = result_150.predictions.eval("actual == predicted").to_numpy()
    counts = np.histogram(confidence, 10, (0, 1))[0]
    gaps = np.histogram(confidence, 10, (0, 1), weights=confidence - is_correct)[0]
    assert compute_reliability_curve(result_150)["tests"].tolist() == counts[counts > 0].tolist()
    assert compute_calibration_error(result_150) == pytest.approx(abs(gaps).sum() / counts.sum())
