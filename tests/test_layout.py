import ast
import json
import re
from importlib import import_module
from pathlib import Path

import pytest

import leafkit
from leafkit.batch.runner import NOTEBOOK_DIRECTORY

LAYERS = ["data", "preprocessing", "features", "models", "study", "show", "batch"]
DOCUMENTED_MODULES = {"leafkit.study.subsets", "leafkit.data.synthetic"}


@pytest.mark.parametrize("layer", LAYERS)
def test_subpackage_imports_only_lower_layers(layer):
    allowed = {layer} if layer == "features" else set(LAYERS[: LAYERS.index(layer) + 1])
    for path in Path(leafkit.__file__).parent.glob(f"{layer}/**/*.py"):
        imported = set(re.findall(r"(?:from|import) leafkit\.(\w+)", path.read_text("utf-8")))
        assert imported & set(LAYERS) <= allowed, path


@pytest.mark.parametrize("name", ["leafkit", *(f"leafkit.{layer}" for layer in LAYERS)])
def test_every_export_resolves_and_is_documented(name):
    module = import_module(name)
    for value in (getattr(module, export) for export in module.__all__):
        assert not callable(value) or value.__doc__, value


def test_notebooks_import_only_from_subpackages():
    allowed = {"leafkit", *(f"leafkit.{layer}" for layer in LAYERS), *DOCUMENTED_MODULES}
    for path in NOTEBOOK_DIRECTORY.rglob("*.ipynb"):
        cells = json.loads(path.read_bytes())["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        modules = {n.module for n in ast.walk(ast.parse(code)) if isinstance(n, ast.ImportFrom)}
        assert {name for name in modules if name.startswith("leafkit")} <= allowed, path
