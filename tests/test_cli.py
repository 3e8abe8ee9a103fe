import csv
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from leafkit import load_catalog
from leafkit.cli import main

SMALL = ["--min-images", "4", "--repeats", "1", "-p", "n_atoms", "16", "-p", "n_batches", "3"]


def test_importing_cli_loads_neither_numpy_nor_pandas():
    code = "import sys, leafkit.cli; print({'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_evaluate_prints_one_json_object(tree, capsys):
    assert main(["evaluate", str(tree), "--json", "--train-size", "3", *SMALL]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["classes"] == ["Fagaceae", "Rosaceae", "Salicaceae"]
    assert (summary["n_images"], summary["resolution"], summary["train_size"]) == (36, 160, 3)
    assert summary["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--train-size", "1.5"], "train_size"), (["-p", "atoms", "3"], "no setting atoms")],
)
def test_evaluate_reports_invalid_option(tree, capsys, options, message):
    assert main(["evaluate", str(tree), *options]) == 1
    assert message in capsys.readouterr().err


def test_prepare_round_trips_catalog_and_refuses_source_directory(tree, tmp_path):
    assert main(["prepare", str(tree), str(tmp_path / "out")]) == 0
    assert list(load_catalog(tmp_path / "out")["species"]) == list(load_catalog(tree)["species"])
    assert main(["prepare", str(tree), str(tree)]) == 1


def test_train_and_identify_escape_user_text(tree, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tree / "Rosaceae/Rosa alba", "reference/=1+1")
    shutil.copytree(tree / "Fagaceae/Quercus alba", "reference/oak & 'elm'")
    image = shutil.copy(tree / "Rosaceae/Rosa nigra/0.png", "@a&b.png")
    options = ["--rank", "label", "--method", "paper", *SMALL, "--min-images", "3"]
    assert main(["train", "reference", "--out", "model", *options]) == 0
    assert "Method paper" in capsys.readouterr().out
    command = [
        "identify",
        "model",
        image,
        "<b>gone.png",
        "--csv",
        "out.csv",
        "--report",
        "out.html",
    ]
    assert main(command) == 0 == main(command)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(r["path"], r["position"], r["taxon"]) for r in rows] == [
        ("'@a&b.png", "1", "'=1+1"),
        ("'@a&b.png", "2", "oak & 'elm'"),
        ("<b>gone.png", "", ""),
    ]
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "&lt;b&gt;gone.png" in page and "oak &amp; &#39;elm&#39;" in page
    assert page.count("data:image/jpeg") == page.count("url(")
    assert page.count('class="image ') == 7

    before = (tmp_path / image).read_bytes()
    assert main(["identify", "model", image, "--report", image]) == 1
    assert main(["identify", "model", image, "--csv", image]) == 1
    assert main(["train", "reference", "--out", image, *options]) == 1
    assert (tmp_path / image).read_bytes() == before


def test_output_is_escaped_on_ascii_console(tree):
    command = [sys.executable, "-m", "leafkit", "evaluate", tree, *SMALL, "--repeats", "3"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert b"\\xb1" in output


def test_version_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"leafkit {version('leafkit')}\n"
