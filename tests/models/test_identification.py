"""`Identifier.identify` with fragments, pools, sets, tables and sheets."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import leafkit
from leafkit import InputError, UnsupportedError, load_model, save_model
from leafkit.models.prediction import Prediction, score_predictions, summarize_predictions

STORED = Path(__file__).parents[1] / "stored"
OAK, ROSE = "Fagaceae/Quercus alba", "Rosaceae/Rosa alba"


@pytest.fixture(scope="module")
def identifier(tree):
    return leafkit.train(tree, method="traits", min_images=4, repeats=1, resolution=64, jobs=1)


@pytest.fixture(scope="module")
def identify(identifier):
    return lambda images, **options: identifier.identify(images, jobs=1, explain=False, **options)


def read_pixels(path):
    return np.array(Image.open(path))


def cut_diagonally(pixels):
    y, x = np.indices(pixels.shape)
    return np.where(y - 80 > 0.5 * (x - 60), 255, pixels).astype(np.uint8)


def test_identify_flags_cut_leaves_and_no_whole_ones(identify, tree):
    images = [read_pixels(path)[:, ::-1] for path in sorted(tree.glob("*/* alba/0.png"))]
    assert [each.incomplete for each in identify(images)] == [False] * 3
    assert [each.incomplete for each in identify(list(map(cut_diagonally, images)))] == [True] * 3


def test_fragment_model_leaves_probabilities_of_whole_leaves_unchanged(identify, tree):
    options = {"min_images": 4, "repeats": 1, "resolution": 64, "jobs": 1}
    plain = leafkit.train(tree, method="traits", fragments=False, **options)
    (expected,), (actual,) = plain.identify(tree / OAK / "0.png"), identify(tree / OAK / "0.png")
    assert expected.incomplete is None and "Fragments are not detected" in repr(plain)
    assert actual.suggestions == pytest.approx(expected.suggestions)


def test_saved_model_gives_same_table(identifier, tree, tmp_path):
    images = [tree / OAK, cut_diagonally(read_pixels(tree / ROSE / "0.png"))]
    save_model(identifier, tmp_path / "model")
    tables = [
        leafkit.answer_table(each.identify(images, by="folder", explain=False, jobs=1))
        for each in (identifier, load_model(tmp_path / "model"))
    ]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_load_model_rejects_each_missing_or_misshapen_format_2_array(identifier, tmp_path):
    save_model(identifier, path := tmp_path / "model.npz")
    arrays = dict(np.load(path))
    for name in [name for name in arrays if name.startswith(("calibration", "fragment"))]:
        others = {key: value for key, value in arrays.items() if key != name}
        for variant in ({}, {name: arrays[name][None]}):
            np.savez(path, **others, **variant)
            with pytest.raises(InputError, match="damaged"):
                load_model(path)


def test_identify_by_folder_pools_leaves_and_names_disagreement(identify, tree, tmp_path):
    directory = shutil.copytree(tree / OAK, tmp_path / "morphotype")
    shutil.copy(tree / ROSE / "0.png", directory / "rose.png")
    (directory / "broken.png").write_bytes(b"no image")
    mixed, pure = identify([directory, tree / ROSE], by="folder")
    assert (mixed.path, mixed.best_taxon, pure.best_taxon) == (
        str(directory),
        "Fagaceae",
        "Rosaceae",
    )
    assert "3 of 4 leaves agree" in repr(mixed) and "rose.png: Rosaceae" in repr(mixed)
    assert "broken.png: " in repr(mixed)
    table = leafkit.answer_table([mixed]).set_index("taxon")
    assert table["votes"].to_dict() == {"Fagaceae": 3, "Rosaceae": 1, "Salicaceae": 0}
    assert set(table["n_leaves"]) == {4} and table["probability"].sum() == pytest.approx(1)


def test_identify_pool_of_one_equals_single_leaf(identify, tree):
    (single,), (pool,) = (identify(tree / OAK / "0.png", by=by) for by in (None, "specimen"))
    assert (pool.probabilities, pool.taxon_set) == (single.probabilities, single.taxon_set)


def test_identify_by_specimen_reads_numbers_from_file_names(identify, tree, tmp_path):
    names = ["Fagaceae_Quercus_alba_Wolfe_12a", "Fagaceae_Quercus_alba_Wolfe_12b", "other"]
    paths = [
        shutil.copy(tree / OAK / f"{i}.png", tmp_path / f"{x}.png") for i, x in enumerate(names)
    ]
    for images in (paths, tmp_path):
        assert [len(each.members) for each in identify(images, by="specimen")] == [2, 1]


def test_identify_scores_labelled_table(identify, tree, tmp_path):
    rows = [
        (tree / OAK / "0.png", "Fagaceae", "Quercus alba", "A/1"),
        (tree / OAK / "1.png", "Fagaceae", "Quercus alba", "A/1"),
        (tree / ROSE / "0.png", "Salicaceae", None, "B"),
        (tree / ROSE / "1.png", "Betulaceae", None, "C"),
        (tmp_path / "missing.png", "Rosaceae", None, "D"),
    ]
    table = pd.DataFrame(rows, columns=["path", "family", "species", "specimen"]).map(
        str, na_action="ignore"
    )
    table.to_csv(tmp_path / "table.csv", index=False)
    expected = {"n_scored": 3, "n_other_taxa": 1, "n_failed": 1, "n_seen_species": 2}
    for source in (table, [str(tmp_path / "table.csv")]):
        score = score_predictions(predictions := identify(source))
        assert score.items() >= (expected | {"accuracy": 0.5, "correct": 2 / 3}).items()
    assert "not accuracy on new ones" in " ".join(summarize_predictions(predictions))
    pools = identify(table, by="specimen")
    assert [each.path for each in pools] == ["A/1", "B", "C", "D"] and pools[-1].error
    assert score_predictions(pools)["correct"] == 0.5
    assert score_predictions(identify(tree / OAK)) == {}


def test_score_predictions_measures_sets():
    shares = {"a": 0.5, "b": 0.3, "c": 0.2}
    template = Prediction("x", shares, probabilities=shares, taxon_set=("a", "b"))
    score = score_predictions([replace(template, actual=label) for label in "aabc"])
    expected = {"accuracy": 1 / 3, "correct": 0.5, "coverage": 0.75, "set_size": 2, "top5": 1}
    assert {name: score[name] for name in expected} == pytest.approx(expected)


def test_identify_grows_set_with_coverage_and_reports_size_beyond_top(identify, tree):
    (narrow,) = identify(tree / OAK / "0.png", coverage=0.5)
    (wide,) = identify(tree / OAK / "0.png", coverage=0.99, top=2)  # beyond what 12 species support
    assert narrow.taxon_set == ("Fagaceae",) and len(wide.taxon_set) == 3
    assert leafkit.answer_table([narrow])["in_set"].tolist() == [True, False, False]
    assert leafkit.answer_table([wide])["set_size"].tolist() == [3, 3]


def test_identify_sums_probabilities_by_order(identifier, tree):
    orders = {"Fagaceae": "Fagales", "Rosaceae": "Rosales", "Salicaceae": "Malpighiales"}
    assert identifier.metadata.orders == orders
    metadata = replace(identifier.metadata, orders=orders | {"Salicaceae": "Rosales"})
    (result,) = replace(identifier, metadata=metadata).identify(tree / OAK / "0.png", top=1)
    share = result.suggestions["Fagaceae"]
    assert result.orders == pytest.approx({"Fagales": share, "Rosales": 1 - share})


def test_identify_warns_of_batch_less_similar_than_held_out_leaves(identifier, tree):
    paths, calibration = sorted(tree.glob("*/* alba/[01].png")), identifier.reliability.calibration
    assert not any(each.shifted for each in identifier.identify(paths, explain=False, jobs=1))
    closer = replace(calibration, similarity=np.ones_like(calibration.similarity))
    strict = replace(identifier, reliability=replace(identifier.reliability, calibration=closer))
    predictions = strict.identify(paths, explain=False, jobs=1)
    assert "far from the training images" in summarize_predictions(predictions)[0]
    assert {len(each.taxon_set) for each in predictions} == {3}


def test_identify_all_leaves_of_sheet(identify, tree):
    sheet = np.hstack([read_pixels(tree / name / "0.png") for name in (OAK, ROSE, OAK)])
    predictions = identify(sheet, leaves="all")
    assert [(each.leaf_index, each.best_taxon) for each in predictions] == list(
        enumerate(["Fagaceae", "Rosaceae", "Fagaceae"])
    )
    assert leafkit.answer_table(predictions)["leaf_index"].unique().tolist() == [0, 1, 2]
    assert [each.leaf_index for each in identify(sheet)] == [None]
    assert [each.leaf_count for each in identify(sheet, leaves="all", by="specimen")] == [3]


def test_train_learns_from_every_leaf_of_sheets(tree, tmp_path):
    for directory in sorted(tree.glob("*/*a"))[:8]:
        (output := tmp_path / directory.relative_to(tree)).mkdir(parents=True)
        sheet = np.hstack([read_pixels(directory / f"{index}.png") for index in range(2)])
        Image.fromarray(sheet).save(output / "sheet.png")
    options = {"min_images": 2, "repeats": 1, "resolution": 64, "fragments": False, "jobs": 1}
    assert len(leafkit.train(tmp_path, method="traits", leaves="all", **options).specimens) == 16


def test_train_learns_another_taxon_from_small_classes(tree, tmp_path):
    catalog = leafkit.load_catalog(tree)
    is_oak, paths = catalog["family"] == "Fagaceae", catalog["path"].tolist()
    table = pd.DataFrame({"path": paths, "label": catalog["family"].mask(is_oak, catalog["path"])})
    options = {"rank": "label", "min_images": 4, "repeats": 1, "resolution": 64, "jobs": 1}
    queries = [table.pop("path")[is_oak].iloc[-1], tree / ROSE / "0.png"]
    table = table.assign(path=paths).query("path != @queries[0]")
    trained = leafkit.train(table, method="traits", fragments=False, **options)
    save_model(trained, tmp_path / "model")
    loaded, features = load_model(tmp_path / "model"), trained.model.references
    expected = trained.reliability.other_taxa.compute_scores(features)
    np.testing.assert_array_equal(loaded.reliability.other_taxa.compute_scores(features), expected)
    assert [each.another_taxon for each in loaded.identify(queries, jobs=1)] == [True, False]


def test_identify_uses_recorded_segmenter(identifier, tree, monkeypatch):
    assert identifier.metadata.segmenter == "classical"
    monkeypatch.setattr("leafkit.preprocessing.detection.find_spec", lambda name: None)
    monkeypatch.setenv("LEAFKIT_SEGMENTER", "sam")
    assert load_model(STORED / "traits_v1.leafkit").identify(STORED / "leaf.png")[0].suggestions
    needs_sam = replace(identifier, metadata=replace(identifier.metadata, segmenter="auto"))
    with pytest.raises(UnsupportedError, match=r"trained with segmenter='auto'.*deep"):
        needs_sam.identify(tree / OAK)
    assert needs_sam.identify(tree / OAK / "0.png", segmenter="classical")[0].suggestions


@pytest.mark.parametrize("options", [{"by": "specimen"}, {"coverage": 0.9}])
def test_format_1_model_says_what_needs_retraining(options):
    stored = load_model(STORED / "traits_v1.leafkit")
    assert "train it again for fragments, pooling, sets" in repr(stored)
    with pytest.raises(UnsupportedError, match="train it again"):
        stored.identify(STORED / "leaf.png", **options)
    assert leafkit.answer_table(stored.identify(STORED / "leaf.png"))["in_set"].isna().all()


@pytest.mark.parametrize("options", [{"by": "plant"}, {"coverage": 90}, {"leaves": "some"}])
def test_identify_rejects_invalid_option(identify, tree, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        identify(tree / OAK, **options)


def test_report_states_candidates_pools_and_fossil_caveat(identifier, tree, tmp_path):
    paths = [str(tree / name) for name in (f"{OAK}/0.png", f"{OAK}/1.png", f"{ROSE}/0.png")]
    table = pd.DataFrame({"path": paths, "specimen": "<b>A/1"})
    predictions = identifier.identify(table, by="specimen", candidates="rosaceae,fagaceae", jobs=1)
    leafkit.write_report(identifier, predictions, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in (
        "considered: Fagaceae, Rosaceae.",
        "untested on fossils",
        "1. &lt;b&gt;A/1",
        "2 of 3",
    ):
        assert text in page
    assert page.count("disagrees") == 1 and str(tree) not in page
