import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from leafkit.errors import InputError
from leafkit.study.validation import check, check_output_directory


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Roses come from one collection, oaks and maples from two; some files are unusable."""
    root, rng = tmp_path_factory.mktemp("leaves"), np.random.default_rng(0)
    rows = []
    for species, family, collections in [
        ("Rosa canina", "Rosaceae", "A" * 12),
        ("Quercus robur", "Fagaceae", "AB" * 5),
        ("Acer rubrum", "Aceraceae", "AB"),
    ]:
        for collection in collections:
            name = f"{len(rows)}.png"
            Image.fromarray(rng.integers(0, 255, (40, 30), np.uint8)).save(root / name)
            rows.append((name, species, family, collection, "7" if len(rows) in (2, 14) else None))
    shutil.copy(root / "0.png", root / "same.png")
    shutil.copy(root / "1.png", root / "conflict.png")
    (root / "cut.png").write_bytes((root / "3.png").read_bytes()[:600])
    Image.new("L", (30, 40), 255).save(root / "blank.png")
    rows += [("same.png", None, "Rosaceae", "A", None)]
    rows += [("conflict.png", "Quercus alba", "Fagaceae", "B", None)]
    rows += [(f"{name}.png", None, "Rosaceae", "B", None) for name in ("cut", "blank", "absent")]
    table = pd.DataFrame(rows, columns=["path", "species", "family", "collection", "specimen"])
    table.to_csv(root / "leaves.csv", index=False)
    return check(root / "leaves.csv", jobs=1)


def list_file_names(table):
    return [Path(path).name for path in table["path"]]


def test_check_lists_unusable_images_and_omits_them_from_counts(report):
    assert list_file_names(report.left_out) == ["cut.png", "blank.png", "absent.png"]
    for reason, word in zip(
        report.left_out["reason"], ("truncated", "blank", "missing"), strict=True
    ):
        assert word in reason
    assert report.counts.query("rank == 'family'").drop(columns="rank").to_numpy().tolist() == [
        ["Fagaceae", "A", 5],
        ["Fagaceae", "B", 6],
        ["Rosaceae", "A", 13],
        ["Sapindaceae", "A", 1],
        ["Sapindaceae", "B", 1],
    ]


def test_check_finds_duplicates_and_label_conflicts(report):
    assert list_file_names(report.duplicates) == ["1.png", "conflict.png", "0.png", "same.png"]
    assert report.duplicates["group"].tolist() == [1, 1, 2, 2]
    assert report.duplicates["conflict"].tolist() == [True, True, False, False]
    assert list_file_names(report.mixed_specimens) == ["2.png", "14.png"]


def test_check_reports_taxon_from_one_collection_as_confounded(report):
    assert report.confounded.to_numpy().tolist() == [
        ["family", "Rosaceae", "A", 13, 1, pytest.approx(6 / 13)],
        ["order", "Rosales", "A", 13, 1, pytest.approx(6 / 13)],
    ]


def test_check_lists_supported_experiments(report):
    experiments = report.experiments.set_index("experiment")
    assert experiments["supported"].tolist() == [True, True] + [False] * 8
    assert experiments["detail"]["Evaluate by family"] == "2 families, 24 images"
    assert "Rosaceae (13)" in experiments["detail"]["Families (Fig. 3A)"]


def test_report_prints_and_saves_its_tables(report, tmp_path):
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0].startswith("26 usable images under")
    assert "Fagaceae 11 5 6" in lines
    assert "absent.png the file is missing" in lines
    assert "renamed Aceraceae now Sapindaceae, by the built-in list 2" in lines
    report.save(tmp_path)
    assert list_file_names(pd.read_csv(tmp_path / "check_left_out.csv")) == list_file_names(
        report.left_out
    )


def test_save_replaces_its_own_tables_but_not_edited_ones(report, tmp_path):
    report.save(tmp_path)
    report.save(tmp_path)
    (edited := tmp_path / "check_flags.csv").write_text("my notes")
    for function in (check_output_directory, report.save):
        with pytest.raises(InputError, match=r"check_flags\.csv was modified"):
            function(tmp_path)
    assert edited.read_text() == "my notes"


def test_check_accepts_collection_without_usable_images(tmp_path):
    (tmp_path / "a.jpg").touch()
    report = check(tmp_path, jobs=1)
    assert str(report).startswith("0 usable images")
    assert not report.experiments["supported"].any()


def test_check_finds_no_defects_in_synthetic_herbarium():
    report = check("synthetic", jobs=1)
    assert len(report.catalog) == 400
    assert report.left_out.empty
    assert report.duplicates.empty
    assert report.notes.empty
