import re
from pathlib import Path

import pandas as pd
import pytest

from leafkit._io import PREPARED_MARKER, stage_files, write_csv
from leafkit.data.catalog import load_catalog
from leafkit.data.directories import list_images
from leafkit.data.notes import catalog_notes
from leafkit.errors import InputError

TAXA = ["species", "genus", "family", "order"]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def create_symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this account cannot create symbolic links")


def get_rows(catalog, *columns):
    return catalog[list(columns)].fillna("").to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "taxa"),
    [
        ("Rosaceae/IMG_0001.jpg", ["", "", "Rosaceae", "Rosales"]),
        ("01 Rosaceae (roses)/a.jpg", ["", "", "Rosaceae", "Rosales"]),
        ("Rosaceae_Rosa_canina/a.jpg", ["Rosa canina", "Rosa", "Rosaceae", "Rosales"]),
        ("Rosaceae_Leaf_front.jpg", ["", "", "Rosaceae", "Rosales"]),
        ("Rosaceae/batch 1/a.jpg", ["", "", "Rosaceae", "Rosales"]),
        ("Rosaceae/Rosa/a.jpg", ["", "Rosa", "Rosaceae", "Rosales"]),
        ("Rosaceae/Rosa canina/a.jpg", ["Rosa canina", "Rosa", "Rosaceae", "Rosales"]),
        ("rosaceae/rosa_canina/top/a.TIFF", ["Rosa canina", "Rosa", "Rosaceae", "Rosales"]),
        ("Rosales/Rosaceae/Rosa/canina/a.png", ["Rosa canina", "Rosa", "Rosaceae", "Rosales"]),
        ("Rosaceae/Fagaceae_Rosa_alba_1.jpg", ["Rosa alba", "Rosa", "Rosaceae", "Rosales"]),
        ("Aceraceae_Acer_rubrum_1.jpg", ["Acer rubrum", "Acer", "Sapindaceae", "Sapindales"]),
    ],
)
def test_load_catalog_reads_taxa_from_directory_and_file_names(tmp_path, name, taxa):
    assert get_rows(load_catalog(create_files(tmp_path, name)), *TAXA) == [taxa]


@pytest.mark.parametrize(
    "names",
    [
        ["Acer rubrum/1.jpg", "Fagus_sylvatica/1.jpg"],
        ["acer_rubrum_ny1079-01-4.jpg", "Fagus sylvatica 2.jpg"],
        ["Sapindaceae/acer_rubrum_1.jpg", "Fagaceae/Fagus sylvatica (2).jpg"],
        ["Sapindaceae/Scans/Acer_rubrum.jpg", "Fagaceae/Scans/Fagus_sylvatica.jpg"],
    ],
)
def test_load_catalog_reads_binomials_without_family(tmp_path, names):
    species = load_catalog(create_files(tmp_path, *names))["species"]
    assert set(species) == {"Acer rubrum", "Fagus sylvatica"}


def test_load_catalog_gives_plain_labels_no_taxa_and_unique_specimens(tmp_path):
    classes = ["Living room", "Red oak", "airport_inside", "bay_area"]
    names = [f"Images/{label}/{stem}.jpg" for label in classes for stem in ("IMG_1a", "IMG_1b")]
    catalog = load_catalog(create_files(tmp_path, *names))
    assert catalog["label"].tolist() == [label for label in classes for _ in "ab"]
    assert catalog[[*TAXA, "lineage", "collection"]].isna().all(axis=None)
    assert catalog["specimen"].is_unique
    assert "split" not in catalog


def test_load_catalog_ignores_english_words_with_latin_endings(tmp_path):
    create_files(tmp_path, "oak/left_camera_1.jpg", "oak/right_camera_1.jpg", "elm/leaf_apex.jpg")
    assert load_catalog(tmp_path)[TAXA].isna().all(axis=None)


def test_load_catalog_reports_skipped_files_unless_hidden(tmp_path):
    create_files(
        tmp_path, "a/1.jpg", "a/._1.jpg", ".git/2.jpg", "__MACOSX/a/3.jpg", "a/Thumbs.db", "a/4.pdf"
    )
    catalog = load_catalog(tmp_path)
    assert get_rows(catalog, "path", "label") == [[str(tmp_path / "a" / "1.jpg"), "a"]]
    assert catalog_notes(catalog)["subject"].tolist() == ["a/4.pdf"]


def test_load_catalog_reads_linked_directories_once(tmp_path):
    create_files(tmp_path, "in/a/1.jpg", "elsewhere/2.jpg")
    create_symlink(tmp_path / "in" / "b", tmp_path / "elsewhere")
    create_symlink(tmp_path / "in" / "a" / "loop", tmp_path / "in")
    assert load_catalog(tmp_path / "in")["label"].tolist() == ["a", "b"]


def test_load_catalog_uses_catalog_table_of_directory(tmp_path):
    create_files(tmp_path, "a/1.jpg", "a/2.jpg")
    (tmp_path / "Catalogue.csv").write_text("path,label\na/1.jpg,oak\n")
    catalog = load_catalog(tmp_path)
    assert catalog["label"].tolist() == ["oak"]
    assert get_rows(catalog_notes(catalog), "subject", "detail") == [
        [str(tmp_path / "a" / "2.jpg"), "not in Catalogue.csv"]
    ]


def test_load_catalog_assigns_specimens_and_lineages():
    catalog = load_catalog(
        pd.DataFrame(
            [
                ("Rosaceae_Rosa_sp_Wolfe_Wolfe_1624a.jpg", None, None),
                ("Rosaceae_Rosa_sp_Wolfe_Wolfe_1624b.jpg", None, None),
                ("Rosaceae_Rosa_sp._9 {WolfeUSGS} [1.96x].jpg", None, None),
                ("Rosaceae_Rosa_sp_Hickey_Hickey_1624a.jpg", None, None),
                ("a.jpg", 1624, "wolfe."),
                ("b.jpg", "s.n.", "Wolfe"),
            ],
            columns=["path", "specimen", "collection"],
        )
    )
    assert get_rows(catalog, "specimen", "lineage") == [
        ["Wolfe:1624", "Rosa sp. (Wolfe)"],
        ["Wolfe:1624", "Rosa sp. (Wolfe)"],
        ["Wolfe:9", "Rosa sp. (Wolfe)"],
        ["Hickey:1624", "Rosa sp. (Hickey)"],
        ["Wolfe:1624", ""],
        [str(Path("b.jpg").absolute()), ""],
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("01 Quercus alba", "2. Quercus alba", "03_Quercus_alba", "(4) quercus alba"),
        *("05-quercus-alba", "06Quercus alba", "A07 Quercus alba", "sp08_Quercus_alba"),
        *("QUERCUS ALBA", "Quercus Alba", "QuercusAlba", "Quercus.alba", "QUERCUS ALBA (cs)"),
        *("Quercus alba (2)", "Quercus alba (CS)", "Quercus_alba_2", "Quercus alba - Copy"),
        *("Quercus alba L.", "Quercus alba2", "Quercus-alba-leaves", "Quercus alba (white oak)"),
        *("White oak (Quercus alba)", "IMG_001_Quercus_alba"),
    ],
)
def test_load_catalog_normalizes_species_spellings(tmp_path, name):
    layouts = ["Fagaceae/{}/1.jpg", "{}/1.jpg", "{}/images/1.jpg", "Fagaceae/{}_1.jpg", "{}.jpg"]
    sources = [
        create_files(tmp_path / str(index), layout.format(name), layout.format("Nerium Oleander"))
        for index, layout in enumerate(layouts)
    ]
    sources.append(
        pd.DataFrame({"path": ["1.jpg", "2.jpg"], "Latin name": [name, "Nerium Oleander"]})
    )
    for source in sources:
        assert sorted(get_rows(load_catalog(source), "species", "genus")) == [
            ["Nerium oleander", "Nerium"],
            ["Quercus alba", "Quercus"],
        ], source


@pytest.mark.parametrize(
    ("name", "species"),
    [
        ("Fagaceae/QUERCUS/ALBA/1.jpg", "Quercus alba"),
        ("fagaceae/quercus/alba/1.jpg", "Quercus alba"),
        ("Fagaceae/01 Quercus/02 alba/1.jpg", "Quercus alba"),
        ("Fagaceae/Quercus/Q. alba/1.jpg", "Quercus alba"),
        ("Fagaceae/Quercoideae/Quercus/alba/1.jpg", "Quercus alba"),
        ("Fagaceae/Kew/Quercus/alba/1.jpg", "Quercus alba"),
        ("Fagaceae/Kew/Quercus_alba_1.jpg Fagaceae/Oslo/Quercus_alba_2.jpg", "Quercus alba"),
        ("Fagaceae/Quercus/quercus_alba_1.jpg", "Quercus alba"),
        ("Quercus alba (Fagaceae)/1.jpg", "Quercus alba"),
        ("Quercus_alba_Fagaceae_1.jpg", "Quercus alba"),
        ("COLO_0030_FAGACEAE_Quercus_alba_H.jpg", "Quercus alba"),
        ("Fagales_Fagaceae_Quercus_alba.jpg", "Quercus alba"),
        ("Fagaceae/Quercus/images/1.jpg", ""),
        ("Fagaceae/Quercus/fagaceae/1.jpg", ""),
        ("Fagaceae/Quercus Fagales/1.jpg", ""),
        ("Fagaceae - Quercus alba - 1.jpg", "Quercus alba"),
        ("Fagaceae/Quercus/hairy one/1.jpg", ""),
        ("Fagaceae/Field trip/1.jpg", ""),
        ("Fabaceae/Inga sp. 1/1.jpg", "Inga sp. 1"),
        ("Fabaceae/Inga/sp2/1.jpg", "Inga sp. 2"),
        ("Fabaceae_Inga_sp2_07.jpg", "Inga sp. 2"),
        ("Fabaceae_Inga_sp_2_07.jpg", "Inga sp. 2"),
        ("Fabaceae_Inga_sp_7.jpg", ""),
    ],
)
def test_load_catalog_reads_species_from_nested_paths(tmp_path, name, species):
    create_files(tmp_path, *re.split(r"(?<=\.jpg) ", name))
    if "/quercus_alba" in name.lower():  # one binomial alone is no evidence
        create_files(tmp_path, "Rosaceae/rosa_canina_1.jpg")
    assert get_rows(load_catalog(tmp_path), "species")[0] == [species]


def test_load_catalog_reads_genus_and_epithet_directories_without_family(tmp_path):
    catalog = load_catalog(create_files(tmp_path, "Acer/rubrum/1.jpg", "Quercus/alba/1.jpg"))
    assert catalog["species"].tolist() == ["Acer rubrum", "Quercus alba"]


def test_load_catalog_reads_binomials_among_camera_file_names(tmp_path):
    create_files(
        tmp_path, "Acer_rubrum.jpg", "Acer_negundo.jpg", *(f"IMG_{i}.jpg" for i in range(6))
    )
    assert load_catalog(tmp_path)["species"].dropna().tolist() == ["Acer negundo", "Acer rubrum"]


@pytest.mark.parametrize("species", ["Quercus suber", "Diospyros kaki", "Inga sp. 1"])
def test_load_catalog_keeps_and_reports_species_under_two_families(tmp_path, species):
    catalog = load_catalog(
        create_files(tmp_path, f"Fagaceae/{species}/1.jpg", f"Rosaceae/{species}/1.jpg")
    )
    assert catalog["lineage"].tolist() == [species] * 2
    assert catalog_notes(catalog)["kind"].tolist() == ["disagreement"]


@pytest.mark.parametrize("classes", [("Fagaceae", "Rosaceae"), ("diseased", "healthy")])
@pytest.mark.parametrize(
    "groups", [("tree 1", "tree 2"), ("Kew", "Oslo"), ("1", "2"), ("松", "橡")]
)
def test_load_catalog_groups_by_unrecognised_subdirectories(tmp_path, classes, groups):
    expected = [f"{name}/{group}" for name in classes for group in groups]
    create_files(tmp_path / "in", *(f"{group}/{view}/1.jpg" for group in expected for view in "ab"))
    catalog = load_catalog(tmp_path / "in")
    assert get_rows(catalog, "species", "lineage") == [
        ["", group] for group in expected for _ in "ab"
    ]
    write_csv(catalog, tmp_path / "saved.csv")
    for source in (catalog, tmp_path / "saved.csv"):
        assert load_catalog(source)["lineage"].equals(catalog["lineage"])


@pytest.mark.parametrize("names", [("images",), ("upper", "Lower side"), ("2019",), ("{} scans",)])
def test_load_catalog_does_not_group_by_generic_subdirectories(tmp_path, names):
    directories = [f"{c}/{name.format(c)}" for c in ("Fagaceae", "Rosaceae") for name in names]
    catalog = load_catalog(create_files(tmp_path / "a", *(f"{d}/1.jpg" for d in directories)))
    assert catalog[["genus", "lineage"]].isna().all(axis=None)
    nested = create_files(tmp_path / "b", *(f"{d}/t{i}/1.jpg" for d in directories for i in (1, 2)))
    expected = {"Fagaceae/t1", "Fagaceae/t2", "Rosaceae/t1", "Rosaceae/t2"}
    assert set(load_catalog(nested)["lineage"]) == expected


def test_load_catalog_groups_by_genus_directories(tmp_path):
    catalog = load_catalog(create_files(tmp_path, "Rosaceae/Rosa/1.jpg", "Rosaceae/Rubus/1.jpg"))
    assert get_rows(catalog, "genus", "lineage") == [
        ["Rosa", "Rosaceae/Rosa"],
        ["Rubus", "Rosaceae/Rubus"],
    ]


def test_load_catalog_skips_recycle_bins_and_outputs(tmp_path):
    create_files(
        tmp_path, "oak/1.jpg", "#recycle/oak/2.jpg", "$RECYCLE.BIN/3.jpg", "oak/@Recycle/4.jpg"
    )
    create_files(tmp_path, f"prepared/{PREPARED_MARKER}", "prepared/images/1.png")
    (tmp_path / "prepared/catalog.csv").write_text("path,flags,original\nimages/1.png,torn,1.jpg")
    with stage_files(tmp_path / "oak", kind="figures") as stage:
        (stage.directory / "figure.png").write_bytes(b"png")
    assert load_catalog(tmp_path)["path"].tolist() == [str(tmp_path / "oak" / "1.jpg")]
    assert get_rows(load_catalog(tmp_path / "prepared"), "flags", "original") == [["torn", "1.jpg"]]
    assert list_images(tmp_path / "prepared") == [str(tmp_path / "prepared/images/1.png")]


def test_list_images_includes_unreadable_formats(tmp_path):
    create_files(tmp_path, "1.CR2", "2.HEIC", "3.txt")
    assert [Path(path).name for path in list_images(tmp_path)] == ["1.CR2", "2.HEIC"]
    assert load_catalog(tmp_path)["path"].tolist() == [str(tmp_path / "2.HEIC")]


def test_load_catalog_keeps_families_with_symbolic_links(tmp_path):
    root = create_files(
        tmp_path / "in", "Rosaceae/Rosa canina/1.jpg", "Archive/2.jpg", "../other/3.jpg"
    )
    create_symlink(root / "Betulaceae/see also", root / "Rosaceae/Rosa canina")
    create_symlink(root / "Betulaceae/parent", tmp_path)
    create_symlink(root / "Fagaceae", root / "Archive")
    assert get_rows(load_catalog(root), "path", "family") == [
        [str(root / "Fagaceae/2.jpg"), "Fagaceae"],
        [str(root / "Rosaceae/Rosa canina/1.jpg"), "Rosaceae"],
    ]
    create_symlink(root / "Ulmaceae", tmp_path / "other")
    create_symlink(root / "Vitaceae", tmp_path / "other")
    with pytest.raises(InputError, match=r"Ulmaceae and .*Vitaceae are symbolic links"):
        load_catalog(root)


def test_load_catalog_resolves_parent_of_linked_table_directory(tmp_path):
    create_files(tmp_path, "real/tables/t.csv", "real/1.jpg", "1.jpg")
    (tmp_path / "real/tables/t.csv").write_text("path\n../1.jpg")
    create_symlink(tmp_path / "link", tmp_path / "real/tables")
    assert Path(load_catalog(tmp_path / "link/t.csv")["path"][0]).samefile(tmp_path / "real/1.jpg")


@pytest.mark.parametrize(
    ("numbers", "expected_groups", "note_count"),
    [
        ([1, 1, 2, 1, 2, 2], [0, 0, 1, 2, 3, 3], 2),
        (["1.23E+11"] * 3 + ["1,23E+11"] * 3, [0, 1, 2, 3, 4, 5], 1),
        ([1, 2, 3, 3, 4, 5], [0, 1, 2, 2, 3, 4], 0),  # may be one misidentified specimen
    ],
)
def test_load_catalog_separates_reused_and_rounded_numbers(numbers, expected_groups, note_count):
    species = ["Acer rubrum"] * 3 + ["Rosa canina"] * 3
    paths = [f"{index}.jpg" for index in range(6)]
    catalog = load_catalog(pd.DataFrame({"path": paths, "species": species, "barcode": numbers}))
    assert catalog["specimen"].factorize()[0].tolist() == expected_groups
    assert (
        sorted(catalog_notes(catalog)["kind"]) == ["placed"] * 2 + ["specimen number"] * note_count
    )


def test_load_catalog_reads_split_from_list_files(tmp_path):
    create_files(tmp_path, "Images/bar/1.jpg", "Images/bar/2.jpg", "Images/gym/1.jpg")
    (tmp_path / "TrainImages.txt").write_bytes(b"bar/1.jpg\r\ngym/9.jpg\r\n")
    (tmp_path / "TestImages.txt").write_text("gym\\1.jpg")
    for source in (tmp_path, tmp_path / "Images"):
        catalog = load_catalog(source)
        assert get_rows(catalog, "label", "split") == [
            ["bar", "train"],
            ["bar", ""],
            ["gym", "test"],
        ]
        assert len(catalog_notes(catalog)) == 2  # one absent, one unlisted
    (tmp_path / "TestImages.txt").write_text("bar/1.jpg")
    with pytest.raises(InputError, match="in both"):
        load_catalog(tmp_path)


def test_load_catalog_reads_split_from_directories_or_column(tmp_path):
    expected = [["oak", "test"], ["elm", "train"]]
    create_files(tmp_path, "Test/oak/1.jpg", "train/elm/1.jpg", "val/elm/1.jpg")
    assert get_rows(load_catalog(tmp_path), "label", "split") == [*expected, ["elm", ""]]
    table = {"path": ["1.jpg", "2.jpg"], "label": ["oak", "elm"], "split": ["TEST", "training"]}
    assert get_rows(load_catalog(pd.DataFrame(table)), "label", "split") == expected


def test_load_catalog_is_idempotent_and_logs_once(tmp_path, caplog):
    source = pd.DataFrame(
        {
            "File": [Path("1.jpg"), "2.jpg", "3.jpg"],
            "species": ["Acer rubrum L.", "Acer sp.", None],
            "family": "Aceraceae",
            "specimen": [1, 2, None],
            "collection": "=A",
        },
        index=[5, 5, 1],
    )
    source_copy = source.copy()
    catalog = load_catalog(source)
    pd.testing.assert_frame_equal(source, source_copy)
    assert not source.attrs
    assert catalog["specimen"].tolist()[:2] == ["=A:1", "=A:2"]

    caplog.clear()
    subset = catalog[1:].assign(user_column=[1, 2])
    reloaded = load_catalog(subset)
    pd.testing.assert_frame_equal(reloaded, subset.reset_index(drop=True))
    assert catalog_notes(reloaded)["subject"].tolist() == ["Aceraceae"]
    assert not caplog.text

    write_csv(catalog, tmp_path / "saved.csv")
    pd.testing.assert_frame_equal(load_catalog(tmp_path / "saved.csv"), catalog)


def test_load_catalog_round_trips_synthetic_source(tmp_path, caplog):
    catalog = load_catalog("synthetic:90")
    assert len(catalog) == 90
    assert not caplog.text
    write_csv(catalog, tmp_path / "saved.csv")
    columns = ["path", *TAXA, "lineage"]
    assert get_rows(load_catalog(tmp_path / "saved.csv"), *columns) == get_rows(catalog, *columns)


def test_load_catalog_rejects_invalid_sources(tmp_path):
    for source, message in [
        (tmp_path / "absent", "no directory or table"),
        (create_files(tmp_path, "leaves.csv"), "holds no images.*leaves.csv"),
        ("synthetic:many", "synthetic:800"),
        (None, "must be a directory"),
        (pd.DataFrame({"family": []}), "no path column"),
    ]:
        with pytest.raises(InputError, match=message):
            load_catalog(source)


def test_load_catalog_parses_all_wilf2021_file_names(real_data):
    names = pd.Series((real_data / "names" / "wilf2021.txt").read_text("utf-8").splitlines())
    catalog = load_catalog(names.to_frame("path"))
    _, genus, epithet, collection = (names.str.split("_").str[i] for i in range(4))
    named = epithet != "sp"
    assert (
        catalog["species"].fillna("").tolist() == (genus + " " + epithet).where(named, "").tolist()
    )
    assert catalog["collection"].tolist() == collection.tolist()
    assert not (catalog["specimen"] == catalog["path"]).any()
    assert "unknown family" not in set(catalog_notes(catalog)["kind"])


def test_load_catalog_reads_real_class_directories(real_data):
    for name, image_count in (("swedish", 1125), ("scenes", 4485)):
        catalog = load_catalog(real_data / name)
        assert (catalog["specimen"].nunique(), catalog["label"].nunique()) == (image_count, 15)
        assert catalog[TAXA].isna().all(axis=None)


def test_optional_columns_are_parsed_and_survive_reloading(tmp_path):
    (tmp_path / "t.csv").write_text(
        "path;PPI;leaf_index;mask\na.jpg;300 dpi;0;m\\a.png\na.jpg;1,200;1;\nb.jpg;72,5;;NA\n"
        "c.jpg;high;;\n"
    )
    catalog = load_catalog(tmp_path / "t.csv")
    assert catalog["dpi"].tolist() == [300, 1200, 72.5, pd.NA]
    assert catalog["leaf_index"].tolist() == [0, 1, pd.NA, pd.NA]
    assert catalog["mask"].tolist() == [str(tmp_path / "m" / "a.png"), pd.NA, pd.NA, pd.NA]
    assert catalog_notes(catalog)[["kind", "subject"]].to_numpy().tolist() == [
        ["invalid value", "dpi"]
    ]
    pd.testing.assert_frame_equal(load_catalog(catalog), catalog)


def test_optional_columns_with_another_meaning_are_not_read():
    frame = pd.DataFrame({"path": ["a.jpg"], "resolution": ["3000x2000"], "mask": ["yes"]})
    assert not {"dpi", "mask"} & set(load_catalog(frame))
    with pytest.raises(InputError, match="leaf_index must be a non-negative integer, not '-1'"):
        load_catalog(frame.assign(leaf_index=-1))


def test_single_image_and_unlabelled_directory_are_listed(tmp_path):
    (tmp_path / "1.jpg").touch()
    for source in (tmp_path, tmp_path / "1.jpg"):
        catalog = load_catalog(source)
        assert catalog["path"].tolist() == [str(tmp_path / "1.jpg")]
        assert catalog[["family", "label"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("names", "families"),
    [
        (["acer_rubrum/1.jpg", "Quercus alba/1.jpg"], ["Sapindaceae", "Fagaceae"]),
        (["acer_rubrum_1.jpg", "cleome_spinosa_1.jpg"], ["Sapindaceae", "Cleomaceae"]),
        (["Iris/1.jpg", "Victoria/1.jpg", "Rosa/1.jpg"], ["", "", ""]),
        (["Victoria park/1.jpg", "Victoria street/1.jpg"], ["", ""]),
    ],
)
def test_only_species_names_give_families(tmp_path, names, families):
    catalog = load_catalog(create_files(tmp_path, *names))
    expected = [[str(tmp_path / name), f] for name, f in zip(names, families, strict=True)]
    assert sorted(get_rows(catalog, "path", "family")) == sorted(expected)


def test_known_genus_takes_precedence_among_directories(tmp_path):
    catalog = load_catalog(create_files(tmp_path, "Fagaceae/Kew/Quercus/1.jpg"))
    assert catalog["genus"].tolist() == ["Quercus"]


def test_institutions_with_similar_collection_codes_stay_distinct():
    columns = {
        "institutionCode": ["K", "P", "NY", "B"],
        "collectionCode": ["Herb", "herb", "", "NY"],
    }
    frame = pd.DataFrame({"path": [f"{i}.jpg" for i in range(4)], "catalogNumber": 1, **columns})
    assert load_catalog(frame)["specimen"].nunique() == 4
