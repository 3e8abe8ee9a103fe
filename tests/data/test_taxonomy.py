from importlib.resources import files

import pandas as pd
import pytest

from leafkit.data.catalog import load_catalog
from leafkit.data.names import CURRENT_NAME, FAMILIES, ORDER_OF, ORDERS, load_genus_families
from leafkit.data.notes import catalog_notes
from leafkit.errors import InputError


def load_columns(synonyms=None, **columns):
    frame = pd.DataFrame(columns)
    return load_catalog(frame.assign(path=[f"{i}.jpg" for i in frame.index]), synonyms=synonyms)


def get_column(catalog, name):
    return catalog[name].fillna("").tolist()


def get_notes(catalog):
    return catalog_notes(catalog).to_numpy().tolist()


def test_family_table_has_apg_iv_counts_and_unique_names():
    assert (len(ORDER_OF), len(ORDERS)) == (416, 64)
    assert set(CURRENT_NAME.values()) <= FAMILIES - set(CURRENT_NAME)
    assert not set(CURRENT_NAME) & set(ORDER_OF)
    table = pd.read_csv(files("leafkit.data") / "families.csv")
    assert sorted(table["family"]) == sorted(FAMILIES)


def test_load_catalog_orders_match_independent_table(real_data):
    table = pd.read_csv(real_data / "names" / "apg4_families.csv")
    catalog = load_columns(family=table["family"])
    assert get_column(catalog, "order") == table["order"].tolist()
    assert set(catalog["family"]) == set(ORDER_OF)


def test_load_catalog_updates_and_reports_old_families(caplog):
    catalog = load_columns(
        family=["Leguminosae", "COMPOSITAE", "aceraceae", "Tiliaceae Juss.", "Aceraceae"]
    )
    assert get_column(catalog, "family") == [
        "Fabaceae",
        "Asteraceae",
        "Sapindaceae",
        "Malvaceae",
        "Sapindaceae",
    ]
    assert get_column(catalog, "order") == [
        "Fabales",
        "Asterales",
        "Sapindales",
        "Malvales",
        "Sapindales",
    ]
    assert get_notes(catalog)[0] == [
        "renamed",
        "Aceraceae",
        "now Sapindaceae, by the built-in list",
        2,
    ]
    assert "renamed: Aceraceae" in caplog.text
    assert "and 3 more" in caplog.text


def test_load_catalog_reports_unknown_family_but_not_ferns_or_conifers():
    catalog = load_columns(family=["Penaeaeceae", "Pinaceae", "Osmundaceae", "indet."])
    assert get_column(catalog, "family") == ["Penaeaeceae", "Pinaceae", "Osmundaceae", ""]
    assert catalog["order"].isna().all()
    assert get_notes(catalog) == [
        ["unknown family", "Penaeaeceae", "kept; the closest known name is Penaeaceae", 1]
    ]


def test_load_catalog_applies_given_order_to_whole_family():
    catalog = load_columns(
        family=["Ulmaceae", "Ulmaceae", "Rosaceae"], order=["Urticales", None, "3"]
    )
    assert get_column(catalog, "order") == ["Urticales", "Urticales", "Rosales"]
    assert get_notes(catalog) == [
        ["order kept", "Ulmaceae", "Urticales as given; APG IV has Rosales", 2]
    ]


def test_load_catalog_applies_given_family_to_whole_genus():
    catalog = load_columns(
        species=["Rosa canina", "Rosa alba", "Acer sp."], family=["Rosaceae", "", ""]
    )
    assert get_column(catalog, "family") == ["Rosaceae", "Rosaceae", "Sapindaceae"]
    assert [note[:2] for note in get_notes(catalog)] == [["placed", "Acer"], ["placed", "Rosa"]]


def test_load_catalog_combines_genus_and_species_columns():
    names = ["alba", "Alba", "alba L.", "Q. alba", "quercus alba", "sp.", "NA", "Fagaceae"]
    catalog = load_columns(species=names, genus=["Quercus"] * 8)
    assert get_column(catalog, "species") == ["Quercus alba"] * 5 + [""] * 3
    assert get_column(catalog, "lineage") == ["Quercus alba"] * 5 + ["Quercus sp."] * 3


def test_load_catalog_groups_by_morphotypes_and_common_names():
    catalog = load_columns(species=["FU07", "Morphotype 12", "Red Oak", "Carya Nutt.", "Carya"])
    assert get_column(catalog, "lineage") == [
        "FU07",
        "Morphotype 12",
        "Red Oak",
        *["Carya sp."] * 2,
    ]
    assert get_column(catalog, "genus") == ["", "", "", "Carya", "Carya"]
    assert [note[0] for note in get_notes(catalog)] == ["not a scientific name"] * 3 + ["placed"]


def test_synonyms_apply_at_every_rank(tmp_path):
    table = tmp_path / "synonyms.csv"
    table.write_text(
        "Old;New\nMichelia;Talauma\nTalauma;Magnolia\nMagnolia;Magnoliaceae\n"
        "Acer rubra;Acer rubrum L.\nAseraceae;Aceraceae\nNemo;Nullus\n"
    )
    catalog = load_columns(
        table, species=["Michelia figo", "Acer rubra"], family=[None, "Aseraceae"]
    )
    assert catalog[["species", "genus", "family", "order", "lineage"]].to_numpy().tolist() == [
        ["Magnolia figo", "Magnolia", "Magnoliaceae", "Magnoliales", "Magnolia figo"],
        ["Acer rubrum", "Acer", "Sapindaceae", "Sapindales", "Acer rubrum"],
    ]
    assert [note[1] for note in get_notes(catalog) if note[0] == "unused synonym"] == [
        "Talauma",  # only an intermediate step of a chain
        "Nemo",
    ]


@pytest.mark.parametrize("suffix", ["subsp. nigrum", "ssp. nigrum", "var. nigrum", "nigrum"])
def test_subspecies_synonym_renames_only_that_subspecies(suffix):
    names = ["Acer saccharum", "Acer saccharum Marsh. subsp. nigrum (Michx.) Desm."]
    names.append("Acer saccharum subsp. floridanum")
    catalog = load_columns({f"Acer saccharum {suffix}": "Acer nigrum"}, species=names)
    assert get_column(catalog, "species") == ["Acer saccharum", "Acer nigrum", "Acer saccharum"]


def test_species_to_family_synonym_applies_only_to_that_species():
    names = ["Celtis australis", "Celtis sinensis"]
    catalog = load_columns({"Celtis australis": "Cannabaceae"}, species=names, family="Ulmaceae")
    assert get_column(catalog, "species") == names
    assert get_column(catalog, "family") == ["Cannabaceae", "Ulmaceae"]


def test_synonyms_rename_morphospecies():
    synonyms = {"Inga sp. A": "Inga vera", "FU07": "Morphotype 3"}
    catalog = load_columns(synonyms, species=["Inga sp. A", "Inga sp. B", "FU07"])
    assert get_column(catalog, "species") == ["Inga vera", "Inga sp. B", "Morphotype 3"]


def test_load_catalog_separates_morphospecies_and_merges_spellings():
    names = ["Inga sp. 1", "inga_sp1", "sp. 2", "Fabaceae sp. 1", "Morphotype 3", "MORPHOTYPE 3"]
    catalog = load_columns(species=names, genus=["Inga"] * 3 + [None] * 3, family="Fabaceae")
    assert get_column(catalog, "lineage") == [
        *("Inga sp. 1", "Inga sp. 1", "Inga sp. 2", "Fabaceae sp. 1"),
        *["Morphotype 3"] * 2,
    ]


def test_load_catalog_parses_common_names_and_numbered_unknowns():
    catalog = load_columns(
        species=["Red maple", "red_Maple", "Unknown 1", "indet. 2"], family="Fabaceae"
    )
    assert get_column(catalog, "species") == ["Red maple"] * 2 + [
        "Fabaceae sp. 1",
        "Fabaceae sp. 2",
    ]
    assert catalog["genus"].isna().all()


def test_load_catalog_ignores_higher_taxa_in_species_column():
    names = ["Rosales", "Plantae", "rosaceae", "Rubus Rosaceae", "Rosaceae Rubus idaeus", "rosacea"]
    catalog = load_columns(species=names, genus="Rubus")
    assert get_column(catalog, "species") == [""] * 4 + ["Rubus idaeus", "Rubus rosacea"]


def test_identity_synonym_keeps_old_family():
    catalog = load_columns({"Aceraceae": "Aceraceae"}, family=["Aceraceae"])
    assert catalog.loc[0, ["family", "order"]].tolist() == ["Aceraceae", "Sapindales"]


def test_synonyms_update_order_of_loaded_catalog():
    catalog = load_columns(
        species=["Celtis australis", "Acer rubrum"], family=["Ulmaceae", "Fagaceae"]
    )
    moved = load_catalog(catalog, synonyms={"Celtis": "Cannabaceae", "Fagaceae": "Aceraceae"})
    assert get_column(moved, "family") == ["Cannabaceae", "Sapindaceae"]
    assert get_column(moved, "order") == ["Rosales", "Sapindales"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("old,new\nAa,Bb\nBb,Aa\n", "cycle: Aa > Bb > Aa"),
        ("old,new\nAa,Bb\nAa,Cc\n", "both Bb and Cc"),
        ("old,new\nAa,\n", "row 2"),
        ("old,new\nAcer rubrum,Sapindales\n", "only an order"),
        ("old\nAa\n", "two columns"),
        ("Aa,Bb\n", "no column headed old"),
    ],
)
def test_load_catalog_rejects_invalid_synonyms(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_columns(tmp_path / "s.csv", family=["Rosaceae"])


def test_genus_table_covers_apg_iv_and_omits_bryophytes():
    families = load_genus_families()
    assert set(ORDER_OF) <= set(families.values()) <= FAMILIES - set(CURRENT_NAME)
    assert not {"Sphagnum", "Marchantia", "Hipericum"} & set(families)


def test_load_catalog_looks_up_family_of_genus():
    catalog = load_columns(species=["Acer rubrum L.", "nyssa sylvatica", "Pinus sp.", "Vicia faba"])
    assert get_column(catalog, "family") == ["Sapindaceae", "Nyssaceae", "Pinaceae", "Fabaceae"]
    assert get_column(catalog, "order") == ["Sapindales", "Cornales", "", "Fabales"]


def test_given_family_takes_precedence_and_conflict_is_reported():
    catalog = load_columns(species=["Celtis australis", "Celtis sp."], family=["Ulmaceae", ""])
    assert get_column(catalog, "family") == ["Ulmaceae"] * 2
    expected = ["disagreement", "Celtis", "kept in Ulmaceae; the built-in list has Cannabaceae", 2]
    assert expected in get_notes(catalog)


def test_synonyms_apply_to_looked_up_family():
    catalog = load_columns({"Nyssaceae": "Cornaceae"}, genus=["Nyssa", "Cornus"])
    assert get_column(catalog, "family") == ["Cornaceae"] * 2
    assert {note[0] for note in get_notes(catalog)} == {"placed", "renamed"}


@pytest.mark.parametrize("family", ["", "Fagaceae"])
def test_misspelt_genus_is_reported_and_not_corrected(family):
    catalog = load_columns(species=["Quercsu alba"], family=[family])
    assert (get_column(catalog, "genus"), get_column(catalog, "family")) == (["Quercsu"], [family])
    detail = "kept; the closest known genus is Quercus (Fagaceae)"
    assert ["unknown genus", "Quercsu", detail, 1] in get_notes(catalog)


def test_labels_and_common_names_get_no_family():
    catalog = load_columns(species=["Victoria plum", ""], label=["Iris", "Rosa"])
    assert get_column(catalog, "family") == ["", ""]


def test_genera_of_wilf2016_are_placed(real_data):
    names = pd.read_csv(real_data / "names" / "wilf2016.csv")["file_name"].str.split("_")
    expected = pd.Series(names.str[0].to_numpy(), names.str[1]).groupby(level=0).first()
    families = get_column(load_columns(genus=expected.index.tolist()), "family")
    assert (expected == families).mean() >= 0.95
