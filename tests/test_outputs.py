"""Outputs replace only unmodified leafkit files, and shared files hold no absolute path."""

import csv
import json
import os
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import leafkit
from leafkit import InputError, _io
from leafkit._io import find_roots, relativize_paths
from leafkit.batch.context import NotebookContext
from leafkit.show import identification

STORED = Path(__file__).parent / "stored"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and pipes")


def write_output(path, text, kind="answers"):
    with _io.stage_file(path, kind=kind) as temporary_path:
        temporary_path.write_text(text)


def read_tree(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@given(st.lists(st.sampled_from(["write", "edit", "delete"]), max_size=8))
def test_stage_file_replaces_exactly_the_unmodified_outputs(tmp_path_factory, actions):
    path, user_text = tmp_path_factory.mktemp("output") / "a.csv", None
    for index, action in enumerate(actions):
        if action == "edit":
            path.write_text(user_text := f"user {index}")
        elif action == "delete":
            path.unlink(missing_ok=True)
            user_text = None
        elif user_text:
            with pytest.raises(InputError, match=r"(?s)a\.csv.*Move or delete"):
                write_output(path, "new")
            assert path.read_text() == user_text
        else:
            write_output(path, f"leafkit {index}")
            assert path.read_text() == f"leafkit {index}"


def test_stage_file_refuses_output_of_another_kind(tmp_path):
    write_output(tmp_path / "a", "weights", kind="model")
    with pytest.raises(InputError, match="no record of writing it as answers"):
        write_output(tmp_path / "a", "rows")


def test_stage_file_replaces_earlier_version_with_converted_line_endings(tmp_path):
    write_output(path := tmp_path / "a.csv", "first\n")
    write_output(path, "second\n")
    path.write_bytes(b"first\r\n")  # as `git checkout` restores it on Windows
    write_output(path, "third")
    assert path.read_text() == "third"


@posix_only
def test_stage_file_keeps_mode_and_symbolic_link(tmp_path):
    write_output(target := tmp_path / "store" / "a.csv", "first")
    target.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(target)
    write_output(link, "second")
    assert link.is_symlink() and target.read_text() == "second"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    target.chmod(0o400)
    with pytest.raises(InputError, match="read-only"):
        write_output(target, "third")


@posix_only
def test_stage_file_writes_to_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        write_output(pipe, "rows")
        assert received.result(timeout=10) == "rows"
    assert list(tmp_path.iterdir()) == [pipe] and pipe.is_fifo()


def test_check_destination_refuses_unusable_paths(tmp_path):
    (tmp_path / "file").write_text("text")
    with pytest.raises(InputError, match="is a directory"):
        _io.check_destination(tmp_path, kind="answers")
    with pytest.raises(InputError, match="cannot create files in"):
        _io.check_destination(tmp_path / "file" / "a.csv", kind="answers")


def test_concurrent_writers_all_reach_the_manifest(tmp_path):
    paths = {tmp_path / f"{index}.csv" for index in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: write_output(path, "rows"), paths))
    assert _io.list_output_files(tmp_path) == paths


def test_stage_files_replaces_nothing_if_one_file_changes_during_the_run(tmp_path):
    for name in "ab":
        write_output(tmp_path / name, "old")
    with (
        pytest.raises(InputError, match="b was modified"),
        _io.stage_files(tmp_path, kind="answers") as stage,
    ):
        for name in "ab":
            (stage.directory / name).write_text("new")
        (tmp_path / "b").write_text("edited")
    assert read_tree(tmp_path) == {"a": b"old", "b": b"edited"}


def test_manifest_of_committed_figures_is_current():
    directory = Path(__file__).parents[1] / "figures"
    record = json.loads((directory / "run.json").read_text("utf-8"))
    names = [name for entry in record["notebooks"].values() for name in entry["files"]]
    paths = [directory / name for name in [*names, "run.json", "index.html"] if "/" not in name]
    assert set(paths) <= _io.list_recorded_files(directory)
    _io.check_destination(*paths, kind=("figures", "report"))


@pytest.fixture
def prepare(tree, tmp_path):
    catalog = leafkit.load_catalog(tree)

    def prepare_rows(*rows):
        options = {"resolution": 64, "jobs": 1}
        return leafkit.prepare_collection(catalog.iloc[list(rows)], tmp_path / "out", **options)

    return prepare_rows


def test_prepare_replaces_its_result_and_deletes_stale_images(prepare, tree, tmp_path):
    output_directory = prepare(0, 1, 2).output_directory
    (output_directory / "notes.txt").write_text("mine")
    prepare(12)
    assert set(read_tree(output_directory)) == {
        "catalog.csv",
        "contact_sheet.pdf",
        "images/0.png",
        "notes.txt",
    }
    assert _io.is_output_directory(output_directory)
    assert _io.is_prepared_image(shutil.copy(output_directory / "images/0.png", tmp_path))
    assert not _io.is_prepared_image(next(tree.rglob("*.png")))


@pytest.mark.parametrize("name", ["catalog.csv", "images/0.png", "images/1.png"])
def test_prepare_refuses_before_reading_images_if_a_file_was_modified(prepare, monkeypatch, name):
    output_directory = prepare(0, 1).output_directory
    with (output_directory / name).open("ab") as file:
        file.write(b"correction")
    expected = read_tree(output_directory)
    monkeypatch.setattr("leafkit.study.export.open_images", None)
    with pytest.raises(InputError, match=f"{Path(name).name} was modified"):
        prepare(12)
    assert read_tree(output_directory) == expected


def test_prepare_keeps_earlier_result_if_writing_fails(prepare, monkeypatch):
    expected = read_tree(output_directory := prepare(0, 1).output_directory)
    monkeypatch.setattr("leafkit.study.export.write_csv", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prepare(12, 13)
    assert read_tree(output_directory) == expected


def test_prepare_interrupted_between_renames_leaves_no_labels_and_can_be_repeated(prepare):
    output_directory, move_file = prepare(0, 1).output_directory, shutil.move

    def interrupt_second_image(source, target):
        if source.name == "1.png":
            raise KeyboardInterrupt
        move_file(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", interrupt_second_image)
        prepare(12, 13)
    assert (output_directory / "catalog.csv").read_bytes() == b""
    prepare(12, 13)
    assert leafkit.load_catalog(output_directory)["family"].tolist() == ["Rosaceae"] * 2


def test_run_save_keeps_edited_table_and_writes_relative_paths(tree, tmp_path):
    run = NotebookContext(tree, out=tmp_path, resolution=64, jobs=1)
    table = run.catalog[["path"]].head(1)
    for _ in range(2):
        run.save_figure("plot", plt.figure(figsize=(2, 1)), table)
    assert pd.read_csv(tmp_path / "plot.csv")["path"].map(Path).tolist() == [
        Path("Fagaceae/Quercus alba/0.png")
    ]
    assert json.loads((tmp_path / "run.json").read_text())["data"] == tree.name
    (tmp_path / "plot.csv").write_text("edited")
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match=r"plot\.csv was modified"):
        run.save_figure("plot", plt.figure(figsize=(3, 1)), table)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("user_file", ["Fagaceae/a.png", "a.png", "a.jpg"])
def test_directory_with_user_images_is_not_an_output_directory(tree, tmp_path, user_file):
    NotebookContext(tree, out=tmp_path, resolution=64, jobs=1).save_figure(
        "plot", plt.figure(figsize=(2, 1)), None
    )
    assert _io.is_output_directory(tmp_path)
    (tmp_path / user_file).parent.mkdir(exist_ok=True)
    Image.new("L", (4, 4)).save(tmp_path / user_file)
    assert not _io.is_output_directory(tmp_path)
    assert _io.list_output_files(tmp_path) == {tmp_path / "plot.png", tmp_path / "run.json"}


@pytest.fixture(scope="module")
def identified(tree):
    model = leafkit.load_model(STORED / "paper_v1.leafkit")
    return model, model.identify([STORED / "leaf.png", tree / "missing.png"], top=2, jobs=1)


def test_answers_csv_has_a_row_for_every_input_and_keeps_added_column(identified, tmp_path):
    _, answers = identified
    leafkit.write_answers(answers, path := tmp_path / "answers.csv")
    header, *rows = csv.reader(path.read_text().splitlines())
    assert ",".join(header[:7]) == "path,position,taxon,probability,unfamiliar,flags,error"
    assert [(row[1], row[6]) for row in rows[:2]] == [("1", ""), ("2", "")]
    assert [row[:7] for row in rows[2:]] == [[answers[1].path, *[""] * 5, answers[1].error]]
    assert rows[2][6] and not any(rows[2][7:])
    path.write_text(path.read_text().replace("error", "error,verdict", 1))
    with pytest.raises(InputError, match="was modified"):
        leafkit.write_answers(answers, path)
    assert not _io.is_output_directory(tmp_path)


def test_report_is_paginated_and_embeds_each_image_once(identified, tree, tmp_path, monkeypatch):
    model, (answer, failure) = identified
    monkeypatch.setattr(identification, "LEAVES_PER_PAGE", 2)
    leafkit.write_report(model, [answer] * 4 + [failure], tmp_path / "a #1.html")
    pages = {name: content.decode() for name, content in read_tree(tmp_path).items()}
    assert set(pages) == {"a #1.html", "a #1.page-2.html", "a #1.page-3.html"}
    assert re.findall(r"<h2>(\d+)", pages["a #1.page-2.html"]) == ["3", "4"]
    assert 'href="a%20%231.page-3.html"' in pages["a #1.html"]
    images = dict(re.findall(r'\.(image-\d+) .*url\("(data:[^"]+)', pages["a #1.html"]))
    assert (
        len(set(images.values())) == len(images) == 2 + len({s.thumbnail for s in answer.similar})
    )
    assert set(re.findall(r'class="image (image-\d+)', pages["a #1.html"])) == set(images)
    assert not any(str(path) in page for page in pages.values() for path in (tree, STORED))
    leafkit.write_report(model, [answer], tmp_path / "a #1.html")
    assert set(read_tree(tmp_path)) == {"a #1.html"}


@posix_only
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann/my leaves/Rosa/1.jpg: unreadable", "Rosa/1.jpg: unreadable"),
        ("data = '/home/ann/my leaves'", "data = 'my leaves'"),
        ("<td>/home/ann/my le...</td>", "<td>my le...</td>"),
        ("/mnt/scans/2024/2.jpg", "2.jpg"),
        ("https://example.org/home/ann/ 1/2", "https://example.org/home/ann/ 1/2"),
    ],
)
def test_relativize_paths(text, expected):
    roots = find_roots(["/mnt/scans/2024/2.jpg", "relative.jpg"], Path("/home/ann/my leaves"))
    assert relativize_paths({"key": [text]}, roots) == {"key": [expected]}


def test_footer_labels_scores_on_possibly_seen_species(tree, small, tmp_path):
    run = NotebookContext(tree, out=tmp_path, resolution=96, jobs=1)
    grouped, ungrouped = (
        leafkit.evaluate(tree, repeats=1, jobs=1, keep_together=group, **small)
        for group in ("species", "specimen")
    )
    assert "possibly seen" not in run.format_footer(grouped)
    assert "possibly seen" in run.format_footer(ungrouped)
    assert "species kept together or random split by specimen: recognition of possibly seen" in (
        run.format_footer(grouped, ungrouped)
    )
