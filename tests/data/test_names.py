import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit.data.names import is_family, parse_file_name, parse_plain_binomial, parse_taxon

TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.mark.parametrize(
    ("name", "genus", "species"),
    [
        ("Quercus robur L., 1753", "Quercus", "Quercus robur"),
        ("QUERCUS  ROBUR", "Quercus", "Quercus robur"),
        ("Quercus Robur", "Quercus", "Quercus robur"),
        ("<i>Quercus</i> *robur*", "Quercus", "Quercus robur"),
        ("Acer rubrum var. trilobum Torr. & A.Gray", "Acer", "Acer rubrum"),
        ("Actephila_excelsa.var.acuminata", "Actephila", "Actephila excelsa"),
        ("Crataegus crus-galli", "Crataegus", "Crataegus crus-galli"),
        ("Nesoluma_st.-johnianum", "Nesoluma", "Nesoluma st.-johnianum"),
        ("Xanthostemon_cf.bracteatum", "Xanthostemon", "Xanthostemon bracteatum"),
        ("Hamamelis_x.intermedia", "Hamamelis", "Hamamelis intermedia"),
        (f"Magnolia {TIMES}soulangeana", "Magnolia", "Magnolia soulangeana"),
        ("Quercus alba x Q. robur", "Quercus", f"Quercus alba {TIMES} robur"),
        ("Rosa xanthina", "Rosa", "Rosa xanthina"),
        ("Afzelia africana", "Afzelia", "Afzelia africana"),
        ("cfFagopsis_sp", "Fagopsis", None),
        ("Acer sp. 2", "Acer", "Acer sp. 2"),
        ("Inga sp02", "Inga", "Inga sp. 2"),
        ("INGA SP. A", "Inga", "Inga sp. A"),
        ("Inga sp. 1 (2)", "Inga", "Inga sp. 1"),
        ("Inga sp. Red Creek (A.Smith 12)", "Inga", "Inga sp. Red Creek"),
        ("Inga sp. (CS)", "Inga", None),
        ("Inga sp. indet.", "Inga", None),
        ("Inga spectabilis", "Inga", "Inga spectabilis"),
        ("Nerium Oleander", "Nerium", "Nerium oleander"),
        ("Quercus (Lobatae) rubra", "Quercus", "Quercus rubra"),
        ("Saxifraga rosacea", "Saxifraga", "Saxifraga rosacea"),
        ("Quercus Fagaceae", "Quercus", None),
        ("Quercus fagales", "Quercus", None),
        ("Rosa Rosoideae", "Rosa", None),
        ("Acer aff. rubrum", "Acer", None),
        ("Nandina ssp.", "Nandina", None),
        ("Carya Nutt.", "Carya", None),
        ("Rosa 'Julia'", "Rosa", None),
        ("Fabaceae sp", None, None),
    ],
)
def test_parse_taxon_returns_genus_and_species(name, genus, species):
    assert parse_taxon(name) == (genus, species)


@pytest.mark.parametrize(
    ("stem", "species", "collection", "specimen"),
    [
        ("Fabaceae_Amorpha_nana _443 {AxelrodUCMP} [1.00x]", "Amorpha nana", "Axelrod", "443"),
        ("Fabaceae_Inga_sp._06-097-02 {Klucking} [1.50x]", "Inga sp.", "Klucking", "06-097-02"),
        ("Fabaceae_Inga_vera_1624b {WolfeUSGS} [1.96x]", "Inga vera", "Wolfe", "1624"),
        ("Fabaceae_Inga_vera_Wolfe_Wolfe_1624a", "Inga vera", "Wolfe", "1624"),
        ("Fabaceae_Inga_vera_Hickey_Hickey_6929_1b", "Inga vera", "Hickey", "6929"),
        ("Fabaceae_Inga_vera_Wing_Wing_015b-002", "Inga vera", "Wing", "015"),
        ("Fabaceae_Inga_vera_NMNS_U0672(2)", "Inga vera", "NMNS", "U0672"),
        ("Fabaceae_Fabaceae_sp_Florissant_FLFO_002608A", None, "Florissant", "FLFO_002608"),
        ("Fabaceae_Inga_vera_IMG_0001", "Inga vera", None, None),
        ("Fabaceae Inga vera 3", "Inga vera", None, None),
        ("Fabaceae_IMG_0001", None, None, None),
        ("Fabaceae_Scan_12", None, None, None),
    ],
)
def test_parse_file_name_returns_taxon_and_specimen(stem, species, collection, specimen):
    assert parse_file_name(stem) == ("Fabaceae", species, collection, specimen)


@pytest.mark.parametrize(
    "stem",
    [
        "IMG_0001",
        "DSC 0042",
        "Echinacea_purpurea_1",
        "",
        "_",
        "not Rosaceae",
        "1a23" * 50 + " algae",
    ],
)
def test_parse_file_name_returns_no_fields_without_family(stem):
    assert parse_file_name(stem) == (None, None, None, None)


def test_is_family_accepts_family_endings():
    assert all(map(is_family, ["Rosaceae", "ROSACEAE", "Rosacea", "Penaeaeceae", "Leguminosae"]))
    assert not any(map(is_family, ["Echinacea", "Dracaena", "Rosales", "leaf1"]))


@given(
    st.sampled_from(["Rosa", "Rosaceae", "Rosales"]),
    st.sampled_from(["alba", "species", "indet", "rosaceae", "rosacea"]),
    st.sampled_from(["", " L.", " (L.) Mill. var. nana", " L. x Rosa canina", " A"]),
)
def test_parse_plain_binomial_agrees_with_parse_taxon(genus, epithet, suffix):
    name = f"{genus} {epithet}{suffix}"
    assert parse_plain_binomial(name) in (None, parse_taxon(name))


@given(st.text("Aacefpsx.-_ ({}1"))
def test_parse_taxon_is_idempotent(text):
    parse_file_name(f"Rosaceae_{text}")
    genus, species = parse_taxon(f"Rosa {text}")
    assert genus == "Rosa"
    assert species is None or parse_taxon(species) == (genus, species)
