"""These tests only read archives. Downloading their images is tested in test_downloads.py."""

import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leafkit.data import darwin_core
from leafkit.data.catalog import load_catalog
from leafkit.data.notes import catalog_notes
from leafkit.errors import InputError

URL = "http://127.0.0.1/"  # never requested
DESCRIPTOR = r"""<archive xmlns="http://rs.tdwg.org/dwc/text/">
<core rowType="http://rs.tdwg.org/dwc/terms/Occurrence" encoding="ISO-8859-1" ignoreHeaderLines="1">
  <files><location>core.csv</location></files><id index="0"/>
  <field index="1" term="http://rs.tdwg.org/dwc/terms/institutionCode" default="K"/>
  <field index="2" term="http://rs.tdwg.org/dwc/terms/catalogNumber"/>
  <field index="3" term="http://rs.tdwg.org/dwc/terms/scientificName"/>
  <field index="4" term="http://rs.tdwg.org/dwc/terms/associatedMedia"/>
  <field term="http://purl.org/dc/terms/license" default="CC0"/>
</core>
<extension rowType="http://rs.gbif.org/terms/1.0/Multimedia" fieldsTerminatedBy="\t"
    fieldsEnclosedBy="">
  <files><location>simple.txt</location></files><coreid index="0"/>
  <field index="1" term="http://purl.org/dc/terms/identifier"/>
  <field index="2" term="http://purl.org/dc/terms/creator"/>
  <field index="3" term="http://purl.org/dc/terms/type"/>
</extension>
<extension rowType="http://rs.tdwg.org/ac/terms/Multimedia">
  <files><location>audubon.csv</location></files><coreid index="0"/>
  <field index="1" term="http://purl.org/dc/terms/identifier"/>
  <field index="2" term="http://rs.tdwg.org/ac/terms/accessURI"/>
  <field index="3" term="http://ns.adobe.com/xap/1.0/rights/UsageTerms"/>
</extension></archive>"""
FILES = {
    "meta.xml": DESCRIPTOR.encode(),
    "core.csv": f"""id,a,b,c,d
1,,007,"Acer rubrum L., 1753",{URL}small.jpg
2,MÜ,007,Acer rubrum,
3,K,s.n.,Rosa canina,{URL}c.png | {URL}d?size=1
4,K,8,Rosa canina,file:///e.jpg
5,K,9,Rosa canina,

""".encode("latin-1"),
    "simple.txt": f'1\t{URL}a.jpg\t"Zoë\tStillImage\r\n1\t{URL}\t\tSound\r\n9\tx\t\t'.encode(),
    "audubon.csv": f"\ufeff2,urn:uuid:1,{URL}b.tif,CC BY\n".encode(),
}


@pytest.fixture
def archive(tmp_path):
    (directory := tmp_path / "export" / "dwca").mkdir(parents=True)
    for name, content in FILES.items():
        (directory / name).write_bytes(content)
    return directory


def test_records_are_joined_to_media(archive):
    catalog = load_catalog(archive)
    assert catalog[["specimen", "family", "url", "license", "creator"]].fillna(
        ""
    ).values.tolist() == [
        ["K:007", "Sapindaceae", f"{URL}a.jpg", "", '"Zoë'],
        ["MÜ:007", "Sapindaceae", f"{URL}b.tif", "CC BY", ""],
        ["K:record 3", "Rosaceae", f"{URL}c.png", "CC0", ""],
        ["K:record 3", "Rosaceae", f"{URL}d?size=1", "CC0", ""],
    ]
    subjects = catalog_notes(catalog).groupby("kind")["subject"].agg(list)
    assert subjects["skipped"] == ["record 1", "record 4", "record 5", "record 9"]
    assert subjects["not downloaded"] == ["4 images"]


def test_zip_gives_same_catalog_as_directory(archive, tmp_path):
    for name, root in (("flat", archive), ("nested", archive.parent)):
        path = shutil.make_archive(tmp_path / name, "zip", root)
        assert load_catalog(path).equals(load_catalog(archive))


def test_included_image_is_listed_at_its_own_path(archive):
    (archive / "audubon.csv").write_text("2,,scans/b.tif,\n2,,../outside.tif,\n")
    paths = load_catalog(archive).query("record_id == '2'")["path"]
    assert paths.tolist() == [str(archive / "scans" / "b.tif")]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("meta.xml", "</core>", "", "not well-formed"),
        ("meta.xml", "core.csv", "../core.csv", "outside the archive"),
        ("meta.xml", "core.csv", "other.csv", "'other.csv', which is missing"),
        ("meta.xml", "Occurrence", "Event", "expected Occurrence"),
        ("meta.xml", "ISO-8859-1", "UTF-8", "core.csv does not decode as UTF-8"),
        ("meta.xml", 'index="4"', 'index="-1"', "index='-1'"),
        ("core.csv", "5,K,9", "5,9", "row 6: 4 cells, expected 5"),
        ("core.csv", "3,K,s.n.", "3,K,s,n", "row 4: 6 cells, expected 5"),
        ("core.csv", "5,K,9", '5,"K,9', "row 6: unexpected end"),
        ("core.csv", "5,K,9", "1,K,9", "two records have the id 1"),
    ],
)
def test_invalid_archive_is_refused_with_cause(archive, name, old, new, message):
    (archive / name).write_bytes(FILES[name].replace(old.encode(), new.encode()))
    with pytest.raises(InputError, match=message):
        load_catalog(archive)


def test_oversized_data_file_is_refused(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(darwin_core, "MAX_DATA_BYTES", 10)
    with pytest.raises(InputError, match="the limit is 10"):
        load_catalog(shutil.make_archive(tmp_path / "large", "zip", archive))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("aA./\\:é ", max_size=300), min_size=2, max_size=2, unique=True))
def test_file_names_are_portable_and_distinct(record_ids):
    names = {darwin_core.make_file_name(i, f"{URL}a.PNG?b.exe").lower() for i in record_ids}
    assert len(names) == 2
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9_-]{,100}\.png", name) for name in names)


def test_real_archives_are_read_or_refused_with_cause(real_data):
    catalog = load_catalog(real_data / "darwin-core" / "gbif")
    lines = (real_data / "darwin-core" / "gbif" / "multimedia.txt").read_text("utf-8").splitlines()
    expected = {(cells[0], cells[3]) for cells in (line.split("\t") for line in lines[1:])}
    assert set(zip(catalog["record_id"], catalog["url"], strict=True)) == expected
    paths = list((real_data / "darwin-core" / "samples").glob("*-*"))
    assert paths
    for path in paths:
        with pytest.raises(InputError, match=r"no media in|no meta\.xml|is a tar file"):
            load_catalog(path)
