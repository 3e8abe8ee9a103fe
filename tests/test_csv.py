import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit._io import unescape_formula, write_csv


def read_cells(path, delimiter=","):
    text = path.read_bytes().decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def test_write_csv_escapes_text_but_not_numbers(tmp_path):
    frame = pd.DataFrame(
        {
            "=name": ["=1+1", "@SUM(A1)", None],
            "score": [-0.5, 2, np.nan],
            "mixed": [-3, "-x", "-4.5"],
            "kind": pd.Categorical(["+a", "b", "b"]),
        }
    )
    before = frame.copy()
    write_csv(frame, tmp_path / "new" / "t.csv")
    assert read_cells(tmp_path / "new" / "t.csv") == [
        ["'=name", "score", "mixed", "kind"],
        ["'=1+1", "-0.5", "-3", "'+a"],
        ["'@SUM(A1)", "2.0", "'-x", "b"],
        ["", "", "-4.5", "b"],
    ]
    pd.testing.assert_frame_equal(frame, before)


def test_write_csv_omits_only_a_row_number_index(tmp_path):
    path = tmp_path / "t.csv"
    write_csv(pd.DataFrame({"n": [1]}, pd.Index(["=A1"], name="+taxon")), path)
    assert read_cells(path) == [["'+taxon", "n"], ["'=A1", "1"]]
    write_csv(pd.DataFrame({"a": ["=x"], "b": ["y"], "n": [1]}).set_index(["a", "b"]), path)
    assert read_cells(path) == [["a", "b", "n"], ["'=x", "y", "1"]]
    write_csv(pd.DataFrame({"n": [1, 2, 3]}).query("n == 2"), path)
    assert read_cells(path) == [["n"], ["2"]]
    write_csv(pd.DataFrame(columns=["n"]), path)
    assert read_cells(path) == [["n"]]


def test_write_csv_adds_byte_order_mark_to_non_ascii_text(tmp_path):
    write_csv(pd.DataFrame({"a": ["Genève"]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes() == b"\xef\xbb\xbfa\r\nGen\xc3\xa8ve\r\n"


@given(st.text("=+-@;,'\" \t\r\nab", min_size=1))
def test_escape_formula_round_trips_any_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    write_csv(pd.DataFrame({"first": ["x"], "text": [text]}), path)
    for delimiter in ",;":
        starts = {cell.lstrip()[:1] for row in read_cells(path, delimiter) for cell in row}
        assert not starts & set("=+-@")
    assert unescape_formula(read_cells(path)[1][1]) == text


def test_write_csv_keeps_existing_file_on_failure(tmp_path, monkeypatch):
    def raise_disk_full(path, data):
        path.write_text("half")
        raise OSError("no space")

    (tmp_path / "t.csv").write_text("old")
    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        write_csv(pd.DataFrame({"a": [1]}), tmp_path / "t.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
