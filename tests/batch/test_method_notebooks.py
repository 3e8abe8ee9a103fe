"""The notebooks' own assertions hold under changed settings, and the settings reach the figures."""

import shutil

import nbformat
import pandas as pd
import pytest
from matplotlib import pyplot

from leafkit.batch.runner import find_notebooks

SMALL = {"repeats": 1, "resolution": 96, "n_atoms": 16, "n_batches": 3, "prepare": False, "jobs": 1}


def run_notebook(number, data, output_directory, **parameters):
    """Execute a notebook's cells with `parameters`, and return its namespace."""
    namespace = {}
    for cell in nbformat.read(find_notebooks([number])[0], 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            pyplot.close("all")
        if "parameters" in cell.metadata.get("tags", ()):
            assert parameters.keys() <= namespace.keys()
            namespace |= SMALL | parameters | {"data": str(data), "out": str(output_directory)}
    return namespace


@pytest.mark.parametrize(
    ("family_count", "settings"),
    [
        (3, {"penalty": 0.01, "step": 11, "levels": 1, "C": 0.01, "gamma": 500.0}),
        (2, {"penalty": 0.6, "step": 3, "levels": 4, "C": 1e5, "gamma": 0.001}),
    ],
)
def test_overview_agrees_with_evaluate_under_changed_settings(
    family_count, settings, tree, tmp_path
):
    for directory in sorted(tree.iterdir())[:family_count]:
        shutil.copytree(directory, tmp_path / "data" / directory.name)
    namespace = run_notebook("00", tmp_path / "data", tmp_path / "out", min_images=6, **settings)
    assert namespace["scores"].shape[1] == family_count
    assert namespace["scores"] == pytest.approx(namespace["reference"].scores[0], abs=0.01)
    assert settings.items() <= namespace["result"].method.get_settings().items()


def test_difference_notebook_applies_threshold_and_omits_published_values(tree, tmp_path):
    settings = {"threshold": 0.5, "levels": 2, "C": 3.0}
    options = {"min_images": 6, "words": [6], "pair_words": 6, "show_published": False}
    namespace = run_notebook("08", tree, tmp_path, **settings, **options)
    assert namespace["encoder"].threshold == 0.5
    assert settings.items() <= namespace["described"].method.get_settings().items()
    assert pd.read_csv(tmp_path / "deng_table3_classes.csv")["published"].isna().all()
