import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score

from leafkit import InputError, Method, evaluate, load_catalog, load_leaf
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.models.classifiers import BalancedRidge
from leafkit.study.extraction import extract_features

OPTIONS = {"resolution": 48, "prepare": False, "jobs": 1}
MEAN_METHOD = Method("mean", lambda leaf: leaf.grey.mean(), RandomForestClassifier())


def test_extract_features_follows_catalog_order(tree):
    catalog = load_catalog(tree).sample(9, random_state=0)
    expected = [[load_leaf(x, resolution=48, prepare=False).grey.mean()] for x in catalog["path"]]
    features = extract_features(catalog, method=MEAN_METHOD, **OPTIONS)
    np.testing.assert_allclose(features, expected, rtol=1e-6)


def test_extract_features_selects_leaf_index_of_each_row(tmp_path):
    Image.fromarray(draw_sheet(3, width=600).image).save(path := tmp_path / "sheet.png")
    catalog = pd.DataFrame({"path": str(path), "leaf_index": [2, 0]})
    expected = [[load_leaf(path, resolution=48, leaf_index=i).grey.mean()] for i in (2, 0)]
    features = extract_features(catalog, method=MEAN_METHOD, resolution=48, jobs=1)
    np.testing.assert_allclose(features, expected, rtol=1e-6)


def test_extract_features_learns_same_codebook_for_any_row_order(tree):
    catalog, options = load_catalog(tree)[::4], OPTIONS | {"n_atoms": 8, "n_batches": 2}
    features = extract_features(catalog, **options)
    assert features.shape == (9, 21 * 8)
    np.testing.assert_array_equal(extract_features(catalog[::-1], **options), features[::-1])
    assert (extract_features(catalog, seed=1, **options) != features).any()


def test_extract_features_never_drops_rows(tree, tmp_path):
    paths = load_catalog(tree)["path"].tolist()[:3]
    (broken := tmp_path / "broken.png").write_text("not an image")
    for extra_path, message in (broken, r"1 of 4 images.*broken\.png"), (paths[0], "keeps 3"):
        catalog = pd.DataFrame({"path": [*paths, str(extra_path)]})
        with pytest.raises(InputError, match=message):
            extract_features(catalog, method=MEAN_METHOD, **OPTIONS)


@pytest.mark.parametrize("name", ["C", "classifier__C", "gamma"])
def test_extract_features_rejects_classifier_settings(tree, name):
    with pytest.raises(InputError, match="setting of the classifier"):
        extract_features(tree, **{name: 2})


def test_plan_as_cv_reproduces_split_accuracies():
    options = OPTIONS | {"method": "traits"}
    result = evaluate("synthetic:120", repeats=3, **options)
    plan, features = result.plan, extract_features(result.images.catalog, **options)
    arguments = {"cv": plan, "scoring": "balanced_accuracy", "params": {"groups": plan.groups}}
    scores = cross_val_score(BalancedRidge(), features, plan.labels, **arguments)
    assert len(set(scores)) > 1
    np.testing.assert_allclose(scores, result.splits["accuracy"])
    with pytest.raises(InputError, match=f"X has {len(features) - 1} rows"):
        cross_val_score(BalancedRidge(), features[1:], plan.labels[1:], cv=plan)
