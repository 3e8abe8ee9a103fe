"""Running any cell of a numbered notebook twice gives the same tables and the same files."""

import ast

import nbformat
import pandas as pd
import pytest
from matplotlib import pyplot

from leafkit.batch.runner import find_notebooks

SMALL = {
    **{"repeats": 2, "resolution": 160, "n_atoms": 16, "n_batches": 3, "min_images": 6},
    **{"resolutions": [64], "words": [10], "pair_words": 20, "jobs": 1},
    **{"methods": ["paper", "traits"], "method": "traits"},
}


def take_snapshot(namespace, output_directory):
    """Return the text of each table and container in `namespace`, and of each CSV written."""
    values = {
        name: value.drop(columns="seconds", errors="ignore").to_csv()
        if isinstance(value, pd.DataFrame)
        else len(value)
        for name, value in namespace.items()
        if isinstance(value, pd.DataFrame | list | dict) and not name.startswith("_")
    }
    tables = {
        path.name: pd.read_csv(path).drop(columns="seconds", errors="ignore").to_csv()
        for path in output_directory.glob("*.csv")
    }
    return values, tables


@pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
def test_each_cell_can_be_run_twice(path, tree, tmp_path):
    namespace, parameter_names = {}, set()
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type != "code":
            continue
        exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", ()):
            parameter_names = {name for name in namespace if not name.startswith("_")}
            values = SMALL | {"data": str(tree), "out": str(tmp_path)}
            namespace |= {name: values[name] for name in parameter_names & values.keys()}
            continue
        assigned = {
            node.id
            for node in ast.walk(ast.parse(cell.source))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        assert not assigned & parameter_names, "a cell overwrites a parameter"
        expected = take_snapshot(namespace, tmp_path)
        exec(cell.source, namespace)
        assert take_snapshot(namespace, tmp_path) == expected, cell.source
        pyplot.close("all")
