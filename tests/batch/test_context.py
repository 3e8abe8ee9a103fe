import re
import shutil
import tomllib
from importlib.resources import files
from pathlib import Path

import nbclient
import nbformat
import pytest
from matplotlib import pyplot

from leafkit import InputError
from leafkit.batch.context import NotebookContext
from leafkit.batch.runner import NOTEBOOK_DIRECTORY


def save_plot(context):
    figure, ax = pyplot.subplots()
    ax.set_title("Rosaceae")
    context.save_figure("plot", figure, None)
    return figure


def test_context_finds_data_beside_the_notebook_directory(tree, tmp_path, monkeypatch):
    shutil.copytree(tree, tmp_path / "my_leaves")
    (tmp_path / "names.csv").write_text("old,new\nRosa alba,Rosa canina\n")
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/00_overview.ipynb").touch()
    monkeypatch.chdir(tmp_path / "notebooks")
    catalog = NotebookContext("my_leaves", synonyms="names.csv").catalog
    assert len(catalog) == 36 and (catalog["species"] == "Rosa canina").sum() == 3


def test_context_gives_each_data_set_its_own_default_directory(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = [shutil.copytree(tree, tmp_path / parent / "leaves") for parent in "abc"]
    directories = []
    for source in [*sources, *sources]:
        save_plot(context := NotebookContext(source))
        directories.append(context.out)
    assert directories[:2] == [Path("figures"), Path("figures_leaves")]
    assert len(set(directories)) == 3 and directories[:3] == directories[3:]
    with pytest.raises(InputError, match="another data set"):
        NotebookContext(sources[0], out="figures_leaves")


@pytest.mark.parametrize("footer", [True, False])
def test_save_figure_embeds_truetype_fonts_and_optional_footer(tree, tmp_path, footer):
    figure = save_plot(NotebookContext(tree, out=tmp_path, formats="pdf", footer=footer))
    content = (tmp_path / "plot.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content
    assert any("seed 0" in text.get_text() for text in figure.texts) == footer


def test_committed_gallery_has_captions_and_no_dead_link():
    directory = NOTEBOOK_DIRECTORY.parent / "figures"
    links = re.findall(r'(?:href|src)="([^"]+)"', (directory / "index.html").read_text("utf-8"))
    assert "identify_report.html" in links and "../notebooks/00_overview.ipynb" in links
    assert [link for link in links if not (directory / link).is_file()] == []
    captions = tomllib.loads(files("leafkit.batch").joinpath("captions.toml").read_text("utf-8"))
    assert {path.stem for path in directory.glob("*.png")} <= set(captions)


def test_progress_bar_leaves_no_output_in_a_notebook():
    code = (
        "import time\n"
        "from leafkit import _progress\n"
        "_progress.DELAY_SECONDS = 0\n"
        "for _ in _progress.track_progress(range(2), 'encoding'):\n"
        "    time.sleep(0.1)"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.execute(notebook)
    (output,) = notebook.cells[0].outputs
    assert (output.output_type, output.data) == ("display_data", {})
