"""What a split keeps together, what it excludes, and how its score is labelled."""

import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from leafkit import (
    InputError,
    UnsupportedError,
    check,
    evaluate,
    load_catalog,
    prepare_collection,
    train,
)
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.show.accuracy import plot_bars, plot_confusion, plot_curve
from leafkit.study.comparison import compare_results, paired_difference
from leafkit.study.exclusions import find_leafless_classes, format_flags
from leafkit.study.images import ImageSettings
from leafkit.study.splitting import SplitSettings, find_components, plan_splits

SEEN_LABEL = "recognition of possibly seen species"
OPTIONS = {"method": "traits", "resolution": 64, "min_images": 4, "repeats": 1, "jobs": 1}


@pytest.fixture
def catalog(tree):
    return load_catalog(tree)


def make_plan(catalog, **options):
    settings = SplitSettings(**{"min_images": 4, "repeats": 8} | options)
    return plan_splits(catalog, settings, ImageSettings(64, prepare=False), jobs=1)


def remove_species(catalog, mask):
    catalog = catalog.copy()
    catalog.loc[mask, ["species", "genus", "lineage"]] = None
    return catalog


def is_kept_together(plan, keys):
    keys = pd.Series(keys).dropna()
    return all(
        keys.groupby(keys.index.isin(split.train)).unique().explode().is_unique
        for split in plan.splits
    )


def get_reasons(plan):
    return dict(plan.images.left_out.to_numpy())


def test_protocol_counts_species_when_all_rows_are_named(catalog):
    assert make_plan(catalog).protocol.full_text == (
        "each species kept together, 50% of each class for training; groups: 12 species (36 images)"
    )


def test_plan_splits_groups_unnamed_rows_when_most_rows_are_named(catalog):
    plan = make_plan(remove_species(catalog, catalog["species"].str.endswith("alba")))
    rows = plan.images.catalog
    assert is_kept_together(plan, rows["species"].fillna(rows["family"]))
    assert plan.protocol.full_text == (
        "each named species kept together, 50% of each class for training; "
        "groups: 9 species (27 images), 3 classes' unnamed images (9 images)"
    )


def test_protocol_is_partly_random_with_one_named_row(catalog):
    protocol = make_plan(remove_species(catalog, catalog.index > 0)).protocol
    assert protocol.full_text == (
        "partly random split, 50% of each class for training; groups: 1 species (1 image); "
        f"split at random: 35 images; {SEEN_LABEL}"
    )


@pytest.mark.parametrize("rank", ["family", "label"])
def test_plan_splits_groups_subfolders_without_calling_them_species(catalog, rank):
    plan = make_plan(
        catalog.assign(species=None, genus=None, lineage="box " + catalog["species"]), rank=rank
    )
    assert is_kept_together(plan, catalog["species"])
    assert "groups: 12 subfolders (36 images)" in plan.protocol.description
    assert "species" not in plan.protocol.description
    assert plan.protocol.possibly_seen_species


def test_protocol_is_random_when_subfolders_equal_classes(catalog):
    catalog = catalog.assign(species=None, lineage=catalog["family"] + "/" + catalog["genus"])
    for rank in ("family", "genus", "label"):
        protocol = make_plan(catalog, rank=rank).protocol
        assert protocol.short_text == f"random split by specimen: {SEEN_LABEL}"


def test_plan_splits_groups_subfolders_on_disk(tree, tmp_path):
    for index, directory in enumerate(sorted(tree.glob("*/*"))):
        shutil.copytree(directory, tmp_path / directory.parent.name / f"tree {index}")
    plan = make_plan(load_catalog(tmp_path))
    assert is_kept_together(plan, plan.images.catalog["path"].map(lambda p: Path(p).parent.name))
    assert "groups: 12 subfolders (36 images)" in plan.protocol.description


def test_plan_splits_groups_subfolders_of_one_label(catalog):
    lineages = ("box/" + catalog["species"]).where(catalog["family"] == "Rosaceae")
    catalog = catalog.assign(species=None, genus=None, family=None, order=None, lineage=lineages)
    plan = make_plan(catalog, rank="label")
    assert is_kept_together(plan, lineages)
    assert plan.protocol.description.endswith(
        "4 subfolders (12 images); split at random: 24 images"
    )


def test_protocol_reports_seen_species_only_above_species_rank(catalog):
    unnamed = remove_species(catalog, catalog.index >= 0)
    scenes = unnamed.assign(family=None, order=None)
    cases = [
        (catalog, {"keep_together": "specimen"}, True),
        (unnamed, {}, True),
        (unnamed, {"rank": "label"}, True),
        (catalog, {"rank": "species", "min_images": 3}, False),
        (scenes, {"rank": "label"}, False),
    ]
    for rows, options, expected in cases:
        assert make_plan(rows, **options).protocol.possibly_seen_species is expected


def test_seen_species_label_is_in_text_json_tables_plots_and_models(catalog):
    unnamed = remove_species(catalog, catalog.index >= 0)
    seen, new = evaluate(unnamed, **OPTIONS), evaluate(catalog, **OPTIONS)
    table = compare_results({1: seen, 2: new}, index_names="size").reset_index()
    for index, (result, expected) in enumerate([(seen, True), (new, False)]):
        assert result.to_dict()["possibly_seen_species"] is expected
        texts = [
            repr(result).splitlines()[0],
            table["protocol"][index],
            result.plan.protocol.short_text,
            plot_confusion(result).get_title(),
            plot_bars(table.iloc[[index]], "size").get_xlabel(),
            plot_curve(table.iloc[[index]], "size", "Size").get_ylabel(),
        ]
        assert [SEEN_LABEL in text for text in texts] == [expected] * len(texts)
    assert [tick.get_text() for tick in plot_bars(table, "size").get_yticklabels()] == ["1 *", "2"]
    plt.close("all")
    assert SEEN_LABEL in repr(train(unnamed, **OPTIONS))


def test_evaluate_with_fixed_lists_gives_one_split_and_no_sd(catalog):
    sides = np.where(catalog["species"].str.endswith("alba"), "test", "train")
    result = evaluate(catalog.assign(split=sides), **OPTIONS | {"repeats": 10})
    assert len(result.splits) == result.to_dict()["repeats"] == 1
    assert not result.possibly_seen_species
    table = compare_results({"lists": result}, index_names="name").reset_index()
    texts = [repr(result), plot_bars(table, "name").get_xlabel()]
    plt.close("all")
    assert "±" not in "".join(texts) and table["accuracy_sd"].isna().all()
    assert str(paired_difference(result, result)) == "+0.0 points (one split, so no interval)"
    mixed = catalog.assign(split=["test", "train", "train"] * 12)
    assert make_plan(mixed).protocol.possibly_seen_species


def test_plan_splits_excludes_unlisted_rows_and_train_uses_them(catalog):
    catalog = catalog.assign(split=["train", "test", None] * 12)
    assert len(train(catalog, **OPTIONS).specimens) == 36
    catalog.loc[2, "path"] += ".absent.png"
    expected = dict.fromkeys(
        catalog["path"][2::3], "on neither the training list nor the test list"
    )
    assert get_reasons(make_plan(catalog)) == expected


def test_plan_splits_excludes_training_duplicate_of_test_image(catalog, tmp_path):
    catalog = catalog.assign(split=["test", "train", "train"] * 12)
    catalog.loc[1, "path"] = path = str(shutil.copy(catalog["path"][0], tmp_path))
    reasons = get_reasons(make_plan(catalog))
    assert list(reasons) == [path] and "listed for testing" in reasons[path]


def test_plan_splits_groups_prepared_image_with_original(catalog):
    originals = catalog["path"].shift().where(catalog.index % 3 == 1)
    plan = make_plan(catalog.assign(original=originals), keep_together="specimen")
    assert is_kept_together(plan, originals.fillna(catalog["path"]))
    assert "12 sets of duplicates (24 images)" in plan.protocol.description


@pytest.mark.parametrize("other_family", ["Rosaceae", "Betulaceae"], ids=["large", "too small"])
def test_plan_splits_excludes_conflicting_duplicates(tree, tmp_path, other_family):
    root = shutil.copytree(tree, tmp_path / "tree")
    (directory := root / other_family / "Aria alba").mkdir(parents=True)
    shutil.copy(original := root / "Fagaceae/Quercus alba/0.png", directory / "copy.png")
    reason = f"duplicate under conflicting labels ({', '.join(sorted(['Fagaceae', other_family]))})"
    plan = make_plan(load_catalog(root))
    assert len(plan.labels) == 35 and get_reasons(plan)[str(original)] == reason
    model = train(root, **OPTIONS)
    assert len(model.specimens) == 35 and f"0.png: {reason}" in model.metadata.left_out


def test_plan_splits_excludes_class_without_leaves(tree, tmp_path):
    root, rng = shutil.copytree(tree, tmp_path / "tree"), np.random.default_rng(0)
    for path in sorted(Path(root, "Rosaceae").rglob("*.png")):
        Image.fromarray(rng.integers(60, 200, (120, 120), np.uint8)).save(path)
    model = train(root, **OPTIONS)
    assert model.model.classes == ["Fagaceae", "Salicaceae"]
    assert "no leaf" in model.metadata.classes_left_out["Rosaceae"]
    report = check(root, jobs=1)
    assert report.flags.query("flag == @QualityFlag.NO_LEAF").to_numpy().tolist() == [
        ["Rosaceae", QualityFlag.NO_LEAF, 12, 1]
    ]
    assert "Rosaceae is left out" in str(report)
    assert not make_plan(load_catalog(root), rank="label").classes_left_out
    prepare_collection(root, tmp_path / "prepared", resolution=64, jobs=1)
    plan = make_plan(load_catalog(tmp_path / "prepared"))
    assert plan.classes_left_out == model.metadata.classes_left_out


def test_format_flags_summarises_by_class():
    flags = [
        QualityFlag.UNCERTAIN_APEX,
        "",
        "",
        "",
        QualityFlag.NO_LEAF,
        f"{QualityFlag.NO_LEAF}; {QualityFlag.UNCERTAIN_APEX}",
        QualityFlag.NO_LEAF,
        QualityFlag.NO_LEAF,
        "",
    ]
    rows = pd.DataFrame({"family": list("AAAABBCCC"), "flags": flags})
    assert format_flags(rows, "family") == [
        f"B: 2 of 2 images ({QualityFlag.NO_LEAF} 2, {QualityFlag.UNCERTAIN_APEX} 1)",
        f"C: 2 of 3 images ({QualityFlag.NO_LEAF} 2)",
        f"A: 1 of 4 images ({QualityFlag.UNCERTAIN_APEX} 1)",
    ]
    assert find_leafless_classes(rows, "family") == ["B", "C"]
    assert find_leafless_classes(rows[4:], "family") == []
    assert find_leafless_classes(rows.assign(label=rows["family"]), "label") == []


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"specimen": list("123") * 4}, "specimen numbers that repeat across species"),
        ({"species": "Rosa alba", "lineage": "Rosa alba"}, "of one species"),
        ({"species": None, "genus": None, "lineage": None}, "none of its images has a species"),
        ({"species": None, "genus": None, "lineage": "Rosaceae/box"}, "of one subfolder"),
    ],
)
def test_plan_splits_reports_cause_of_one_sided_class(catalog, columns, expected):
    for column, values in columns.items():
        catalog.loc[catalog["family"] == "Rosaceae", column] = values
    assert expected in make_plan(catalog).classes_left_out["Rosaceae"]


def test_plan_splits_error_names_shared_specimen_numbers(catalog):
    with pytest.raises(UnsupportedError, match="Fagaceae: specimen numbers that repeat"):
        make_plan(catalog.assign(specimen=list("123") * 12))


@pytest.mark.parametrize("function", [evaluate, train])
def test_configure_method_rejects_random_state(catalog, function):
    with pytest.raises(InputError, match="pass seed=5"):
        function(catalog, method="paper", random_state=5)


@given(st.lists(st.tuples(*[st.none() | st.integers(0, 5)] * 2), min_size=1, max_size=12))
def test_find_components_equals_transitive_closure(rows):
    keys = np.array(rows, float)
    adjacency = (keys[:, None] == keys).any(axis=2) | np.eye(len(rows), dtype=bool)
    components = find_components(list(keys.T))
    expected = np.linalg.matrix_power(adjacency, len(rows))
    np.testing.assert_array_equal(components[:, None] == components, expected)


def test_plan_splits_groups_recompressed_duplicates(tree, tmp_path):
    root = shutil.copytree(tree, tmp_path / "tree")
    originals = sorted(root.glob("*/* alba/*.png"))
    for path in originals:
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
    plan = make_plan(load_catalog(root), keep_together="specimen")
    assert is_kept_together(plan, plan.images.catalog["path"].str[:-4])
    expected = {str(path.with_suffix(suffix)) for path in originals for suffix in (".png", ".jpg")}
    assert set(check(root, jobs=1).duplicates["path"]) == expected
