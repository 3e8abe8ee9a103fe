import csv
import io
import unicodedata
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit.data import tables
from leafkit.data.catalog import load_catalog
from leafkit.data.notes import catalog_notes
from leafkit.errors import InputError

CLEAN = (
    "path,specimen,species,family,collection\n"
    "scans/été.jpg,000435,Quercus robur,Fagaceae,Genève\n"
    "scans/b.JPG,7,Rosa canina,Rosaceae,NA\n"
)


def load_rows(path):
    catalog = load_catalog(path)
    return catalog[["path", "specimen", "species", "order"]].to_numpy().tolist()


@pytest.fixture
def expected(tmp_path):
    return [
        [str(tmp_path / "scans" / "été.jpg"), "Genève:000435", "Quercus robur", "Fagales"],
        [str(tmp_path / "scans" / "b.JPG"), "NA:7", "Rosa canina", "Rosales"],
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n").replace(",", ";"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace("\n", "\n,,,,\n\n"), "utf-8"),
        (CLEAN.replace(",", " , "), "utf-8"),
        (CLEAN.replace("/", "\\"), "utf-8"),
        (CLEAN.replace("path,specimen", "File Name,CATALOG_NUMBER"), "utf-8"),
        ("sep=;\nLeaves, by family\nFile;leaves\n" + CLEAN.replace(",", ";"), "utf-8"),
        ('"Best" leaves\n' + CLEAN, "utf-8"),
        (CLEAN + CLEAN + "Total,2\n", "utf-8"),
    ],
)
def test_load_catalog_accepts_text_table_dialects(tmp_path, expected, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert load_rows(tmp_path / "t.csv") == expected


@given(
    st.lists(st.text("abéèüñç ,;\"'", min_size=1).map(lambda text: f"x{text}x"), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(",;\t"),
)
def test_read_table_round_trips_cells(tmp_path_factory, labels, encoding, delimiter):
    path, text = tmp_path_factory.mktemp("table") / "t.csv", io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "label"), *enumerate(labels)])
    path.write_bytes(text.getvalue().encode(encoding))
    table = tables.read_table(path, {"id": ["id"], "label": ["label"]}, "id", [])
    assert table["label"].tolist() == labels


def test_load_catalog_reads_workbook_cells_as_displayed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About these leaves"])
    sheet = book.create_sheet("Leaves")
    for row in (["Title"], [], ["Family", "File", "Specimen"], ["Rosaceae", "a.jpg", 435]):
        sheet.append(row)
    sheet.append([None, "b.jpg", 12.0])
    sheet["C4"].number_format = "000000"
    sheet["C1000000"].number_format = "0.0"
    sheet.merge_cells("A4:A5")
    book.create_sheet("Old").append(["path"])
    book.save(tmp_path / "t.xlsx")
    catalog = load_catalog(tmp_path / "t.xlsx")
    assert catalog[["specimen", "family"]].to_numpy().tolist() == [
        ["000435", "Rosaceae"],
        ["12", "Rosaceae"],
    ]
    assert catalog_notes(catalog)["subject"].tolist() == ["sheet Old"]


@given(st.lists(st.tuples(*[st.text('a" ,', max_size=4)] * 3), min_size=1, max_size=6))
def test_read_table_keeps_tsv_rows_with_stray_quotes(tmp_path_factory, remarks):
    path = tmp_path_factory.mktemp("table") / "t.txt"
    lines = [f"{a}\t{index}\t{b}\tlabel{index}\t{c}" for index, (a, b, c) in enumerate(remarks)]
    path.write_text("\n".join(["a\tid\tb\tlabel\tc", *lines]))
    table = tables.read_table(path, {"id": ["id"], "label": ["label"]}, "id", [])
    assert table.to_numpy().tolist() == [[str(i), f"label{i}"] for i in range(len(remarks))]


@pytest.mark.parametrize("delimiter", ",\t")
def test_load_catalog_accepts_multiline_quoted_cells(tmp_path, delimiter):
    text = 'path,label,remarks\n"a.jpg",oak,"torn\n5"" long"\nb.jpg,"elm",\n'
    (tmp_path / "t.txt").write_text(text.replace(",", delimiter))
    assert load_catalog(tmp_path / "t.txt")["label"].tolist() == ["oak", "elm"]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("a.jpg;b.jpg", ["a.jpg", "b.jpg"]),
        ("a.jpg ; b.JPG;", ["a.jpg", "b.JPG"]),
        ("a.jpg, b.jpg|c.pdf|d.png", ["a.jpg", "b.jpg", "d.png"]),
        ("upper|lower.jpg", ["upper|lower.jpg"]),
        ("a;b.jpg|c, d.jpg", ["a;b.jpg", "c, d.jpg"]),
        ("saved.tif|copy.jpg", ["saved.tif|copy.jpg"]),
    ],
)
def test_load_catalog_splits_path_lists_only_between_files(tmp_path, cell, names):
    if cell.startswith("saved"):
        try:
            (tmp_path / cell).touch()
        except OSError:
            pytest.skip("the file system does not allow | in names")
    (tmp_path / "t.csv").write_text(f'path\n"{cell}"\n')
    assert [Path(path).name for path in load_catalog(tmp_path / "t.csv")["path"]] == names


def test_load_catalog_skips_urls_with_ambiguous_suffix(tmp_path):
    for name in ("1/original.jpg", "original.jpg", "get.jpg", "other.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    tails = ["1/original.jpg", "2/original.jpg", "get.jpg?id=3", "get.jpg?id=4", "5/other.jpg?s=2"]
    (tmp_path / "t.csv").write_text("path\n" + ";".join(f"https://example.org/{t}" for t in tails))
    catalog = load_catalog(tmp_path / "t.csv")
    assert catalog["path"].tolist() == [str(tmp_path / n) for n in ("1/original.jpg", "other.jpg")]
    assert catalog_notes(catalog)["detail"].str.startswith("2 URLs end in").tolist() == [True] * 3


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_load_catalog_matches_either_unicode_normal_form(tmp_path, on_disk, in_table):
    image = tmp_path / unicodedata.normalize(on_disk, "Genève/été.jpg")
    image.parent.mkdir()
    image.touch()
    text = unicodedata.normalize(in_table, "path\nGenève/été.jpg")
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert Path(load_catalog(tmp_path / "t.csv")["path"][0]).samefile(image)


def test_load_catalog_applies_encoding_to_table_and_synonyms(tmp_path):
    table, synonyms = tmp_path / "t.csv", tmp_path / "s.csv"
    table.write_text("path,collection,species\nDvořák.jpg,Dvořák,Typ ř1", "cp1250")
    synonyms.write_text("old,new\nTyp ř1,Acer rubrum", "cp1250")
    assert "Dvoøák" in catalog_notes(load_catalog(table))["detail"][0]
    (tmp_path / "Dvořák.jpg").touch()
    catalog = load_catalog(table, synonyms=synonyms, encoding="cp1250")
    assert catalog.loc[0, ["collection", "species"]].tolist() == ["Dvořák", "Acer rubrum"]
    for encoding, message in [
        (None, "not found, but .* --encoding"),
        ("utf-8", "does not decode as utf-8"),
        ("czech", "encoding='czech'"),
    ]:
        with pytest.raises(InputError, match=message):
            load_catalog(table, encoding=encoding)


@given(st.text("aDřáÉßøЖ松é", min_size=1))
def test_decode_text_never_decodes_utf8_as_cp1252(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text(f"path\n{text}", "utf-8")
    assert tables.decode_text(path, None, []) == path.read_bytes().decode()


def test_load_catalog_reads_darwin_core(tmp_path):
    (tmp_path / "saved 1.jpg").touch()
    (tmp_path / "t.txt").write_text(
        "dwc:institutionCode\tcollectionCode\tcatalogNumber\tscientificName\tassociatedMedia\n"
        "K\tHerb\t01\tAcer rubrum (L.) Mill.\ta.jpg | b.jpg\n"
        "P\tHerb\t01\tRosa L.\thttps://example.org/saved%201.jpg|https://example.org/other.jpg\n"
        f"P\t\t01\tRosa L.\t{(tmp_path / 'c d.jpg').as_uri()}\n"
        "P\tHerb\t02\tRosa L.\t\n"
    )
    catalog = load_catalog(tmp_path / "t.txt")
    assert catalog[["path", "specimen", "lineage"]].to_numpy().tolist() == [
        [str(tmp_path / "a.jpg"), "K Herb:01", "Acer rubrum"],
        [str(tmp_path / "b.jpg"), "K Herb:01", "Acer rubrum"],
        [str(tmp_path / "saved 1.jpg"), "P Herb:01", "Rosa sp. (P Herb)"],
        [str(tmp_path / "c d.jpg"), "P:01", "Rosa sp. (P)"],
    ]
    assert catalog_notes(catalog)["subject"].tolist() == [
        "https://example.org/other.jpg",
        "row 5",
        "Acer",
        "Rosa",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "no column headed path"),
        ("t.csv", b"picture,family\na.jpg,Rosaceae", "starts with: picture, family"),
        ("t.csv", b"path,family\n", "no rows"),
        ("t.csv", b"path,family\na,Rosaceae", "a has no image extension"),
        ("t.csv", b"path,species\na.jpg,Rosa alba L., 1753", "row 2: 3 cells under 2 headers"),
        ("t.csv", b'path,label\na.jpg,"oak\nb.jpg,elm\n', "row 2: .* stray quotation mark"),
        ("t.csv", b'path,size\na.jpg,"5\nb.jpg,6"\n', "row 2: .* stray quotation mark"),
        ("t.csv", b"path,family,Family\na.jpg,Rosaceae,Fagaceae", "two different columns"),
        ("t.csv", b"path,split\na.jpg,1", "must say train or test, not 1"),
        ("t.csv", b"\x81\x8d\x00\xff\x90", "save it as CSV UTF-8"),
        ("t.xls", b"\xd0\xcf\x11\xe0", "save it as xlsx"),
    ],
)
def test_load_catalog_names_cause_of_invalid_table(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_catalog(tmp_path / name)


def test_load_catalog_limits_uncompressed_workbook_size(tmp_path, monkeypatch):
    openpyxl.Workbook().save(tmp_path / "t.xlsx")
    monkeypatch.setattr(tables, "MAX_BYTES", (tmp_path / "t.xlsx").stat().st_size)
    with pytest.raises(InputError, match="the limit for a table"):
        load_catalog(tmp_path / "t.xlsx")
