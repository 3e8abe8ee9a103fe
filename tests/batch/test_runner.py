import json
import os

import nbformat
import pytest

from leafkit import InputError, _io
from leafkit.batch import runner
from leafkit.batch.runner import make_figures

SMALL = {"repeats": 2, "resolution": 96, "n_atoms": 16, "n_batches": 3, "min_images": 6}


def test_every_notebook_runs_on_a_small_collection(tree, tmp_path):
    sizes = {"resolutions": [64, 200], "words": [10, 20], "methods": ["paper", "traits"]}
    options = (
        SMALL | sizes | {"method": "traits", "formats": "svg", "resolution": 160, "pair_words": 20}
    )
    record = make_figures(str(tree), out=tmp_path, parameters=options)
    skipped = {k: v for entry in record["notebooks"].values() for k, v in entry["skipped"].items()}
    assert "collection" in skipped["wilf_collections"] and "at least 50" in skipped["wilf_figS3"]
    wilf = ["fig1", "fig2", "fig3a", "fig3b", "figS1", "figS2a", "figS2b", "table1", "shape"]
    deng = ["fig1", "fig2", "fig3", "fig4", "fig5", "fig6", "table2", "table3"]
    page = (tmp_path / "index.html").read_text("utf-8")
    for start in [*(f"wilf_{name}" for name in wilf), *(f"deng_{name}" for name in deng)]:
        assert {path.suffix for path in tmp_path.glob(f"{start}_*")} == {".png", ".csv", ".svg"}
        assert start in page
    assert json.loads((tmp_path / "run.json").read_text()) == record
    with pytest.raises(InputError, match="another data set"):
        make_figures(out=tmp_path)


def test_make_figures_rejects_unknown_parameter(tmp_path):
    with pytest.raises(InputError, match="did you mean repeats"):
        make_figures(out=tmp_path, parameters={"repeets": 2})


@pytest.mark.parametrize(("code", "message"), [("1 / 0", "ZeroDivision"), ("1", "did not write")])
def test_make_figures_keeps_existing_figures_on_failure(tmp_path, monkeypatch, code, message):
    template = nbformat.read(runner.find_notebooks(["03"])[0], 4)
    template.metadata.leafkit.figures = ["old"]
    for name, source in (("01_good", "open(out + '/old.png', 'w').close()"), ("02_bad", code)):
        template.cells[2:] = [nbformat.v4.new_code_cell(source)]
        nbformat.write(template, tmp_path / f"{name}.ipynb")
    monkeypatch.setattr(runner, "NOTEBOOK_DIRECTORY", tmp_path)
    with _io.stage_file(tmp_path / "old.png", kind="figures") as path:
        path.write_text("earlier")
    with pytest.raises(InputError, match=message):
        make_figures(out=tmp_path)
    assert (tmp_path / "old.png").read_text() == "earlier"


def test_copy_notebooks_keeps_user_files(tmp_path):
    (tmp_path / "00_overview.ipynb").write_text("mine")
    copied, kept = runner.copy_notebooks(tmp_path)
    assert [path.read_text() for path in kept] == ["mine"]
    assert tmp_path / "tutorials" / "5_your_own_leaves.ipynb" in copied


def test_copy_notebooks_updates_only_unmodified_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "NOTEBOOK_DIRECTORY", source := tmp_path / "source")
    source.mkdir()
    for version in ("first", "second"):
        for name in ("a.ipynb", "b.ipynb"):
            (source / name).write_text(version)
        copied, kept = runner.copy_notebooks(tmp_path / "lesson")
        (tmp_path / "lesson" / "b.ipynb").write_text("mine")
    assert [path.read_text() for path in copied + kept] == ["second", "mine"]


@pytest.fixture
def make_plot(tree, tmp_path, monkeypatch):
    """Run one notebook that writes plot.png and a file of another kind, and prints paths."""
    template = nbformat.read(runner.find_notebooks(["03"])[0], 4)
    template.metadata.leafkit.figures = ["plot"]
    code = (
        "from leafkit._io import stage_file\n"
        "for name, kind in [('plot.png', 'figures'), ('page.html', 'report')]:\n"
        "    with stage_file(f'{out}/{name}', kind=kind) as path:\n"
        "        path.write_text(str(seed))\n"
        "print(f'{data}/Rosaceae/1.png', out)"
    )
    template.cells[2:] = [nbformat.v4.new_code_cell(code)]
    nbformat.write(template, tmp_path / "01_plot.ipynb")
    monkeypatch.setattr(runner, "NOTEBOOK_DIRECTORY", tmp_path)
    return lambda seed: make_figures(str(tree), out=tmp_path / "out", parameters={"seed": seed})


def test_make_figures_can_be_repeated_and_writes_no_absolute_path(make_plot, tree, tmp_path):
    make_plot("1")
    make_plot("2")
    assert (tmp_path / "out/plot.png").read_text() == "2"
    assert _io.can_replace(tmp_path / "out/page.html", kind="report")
    texts = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert any("Rosaceae/1.png" in text for text in texts)
    assert not any(tree.parent.name in text for text in texts)


@pytest.mark.parametrize("name", ["index.html", "plot.png", "notebooks/01_plot.ipynb"])
def test_make_figures_refuses_user_file_before_executing(make_plot, tmp_path, monkeypatch, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    monkeypatch.setattr("papermill.execute_notebook", None)
    with pytest.raises(InputError, match=path.name):
        make_plot(1)
    assert path.read_text() == "mine"


def test_make_figures_refuses_directory_of_concurrent_run(make_plot, tmp_path, monkeypatch):
    monkeypatch.setattr(_io, "LOCK_TIMEOUT", 0)
    with (
        _io.stage_files(tmp_path / "out", kind="figures", exclusive=True),
        pytest.raises(InputError, match="another leafkit process"),
    ):
        make_plot(1)


def test_make_figures_backs_up_outputs_that_predate_manifests(make_plot, tree, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    record = {"data": str(tree), "notebooks": {"01_plot": {"files": ["plot.png"]}}}
    (output_directory / "run.json").write_text(json.dumps(record))
    (output_directory / "plot.png").write_text("possibly edited")
    assert _io.is_output_directory(output_directory)
    assert make_plot(1)["data"] == tree.name
    contents = {path.read_text() for path in output_directory.rglob("plot.png")}
    assert contents == {"1", "possibly edited"}


@pytest.fixture
def write_notebooks(tmp_path, monkeypatch):
    """Replace the notebooks by one for each source, which may wait for a file with `wait_for`."""
    template = nbformat.read(runner.find_notebooks(["03"])[0], 4)
    template.metadata.leafkit.figures = []
    preamble = (
        f"import os, pathlib, sys, time\nroot = pathlib.Path({str(tmp_path)!r})\n"
        "def wait_for(name):\n"
        "    deadline = time.time() + 200\n"
        "    while not (root / name).exists():\n"
        "        assert time.time() < deadline\n"
        "        time.sleep(0.05)\n"
    )
    monkeypatch.setattr(runner, "NOTEBOOK_DIRECTORY", tmp_path)
    monkeypatch.setattr(runner, "count_concurrent_notebooks", lambda _: 2)

    def write_sources(*sources, tags=()):
        for index, source in enumerate(sources):
            cell = nbformat.v4.new_code_cell(preamble + source)
            cell.metadata.tags = list(tags[index : index + 1])
            template.cells[2:] = [cell]
            nbformat.write(template, tmp_path / f"2{index}_test.ipynb")

    return write_sources


def test_concurrent_notebooks_compute_a_shared_entry_once(write_notebooks, tmp_path, empty_cache):
    empty_cache()
    source = (
        "from leafkit._cache import get_or_compute\nimport numpy\n"
        "(root / 'ready_{0}').touch(); wait_for('ready_{1}')\n"
        "def compute_entry():\n"
        "    (root / 'computed_{0}').touch(); time.sleep(1)\n"
        "    return dict(value=numpy.ones(1))\n"
        "get_or_compute('a' * 32, compute_entry)"
    )
    write_notebooks(source.format(0, 1), source.format(1, 0))
    assert list(make_figures(out=tmp_path / "out")["notebooks"]) == ["20_test", "21_test"]
    assert len(list(tmp_path.glob("computed_*"))) == 1


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize(
    ("source", "error"),
    [("1 / 0", InputError), ("os.kill(os.getppid(), 2); wait_for('never')", KeyboardInterrupt)],
)
def test_failure_or_interrupt_stops_every_kernel(write_notebooks, tmp_path, source, error):
    write_notebooks(
        "open(out + '/old.png', 'w').close()\n(root / 'pid').write_text(str(os.getpid()))\n"
        "(root / 'ready').touch(); wait_for('never')",
        f"wait_for('ready'); {source}",
        "(root / 'third_started').touch()",
    )
    with _io.stage_file(tmp_path / "out/old.png", kind="figures") as path:
        path.write_text("earlier")
    with pytest.raises(error):
        make_figures(out=tmp_path / "out")
    assert (tmp_path / "out/old.png").read_text() == "earlier"
    assert not (tmp_path / "third_started").exists()
    assert not (tmp_path / "out/notebooks/20_test.failed.ipynb").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_console_shows_each_warning_once_except_demonstrations(write_notebooks, tmp_path, capsys):
    sources = [f"print({text!r}, file=sys.stderr)" for text in ("Qercus", "warning", "warning")]
    write_notebooks(*sources, tags=["demonstration"])
    make_figures(out=tmp_path / "out")
    console = capsys.readouterr().err
    assert console.count("warning") == 1 and "Qercus" not in console
