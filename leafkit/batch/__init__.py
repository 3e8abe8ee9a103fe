"""Run the notebooks through papermill, and record their figures."""

lazy from leafkit.batch.context import NotebookContext
lazy from leafkit.batch.manifest import resolve_input_path
lazy from leafkit.batch.runner import make_figures

__all__ = [
    "NotebookContext", "make_figures", "resolve_input_path",
]  # fmt: skip
