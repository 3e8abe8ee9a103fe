"""Execute notebooks concurrently, each in a new Jupyter kernel, under one progress line."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode
from tqdm import tqdm
from traitlets import default

from leafkit._entry_lock import LOCK_DIRECTORY_VARIABLE
from leafkit._progress import PROGRESS_FILE_VARIABLE

#: The tag of a cell that provokes a warning on purpose, which is kept off the console.
DEMONSTRATION_TAG = "demonstration"
_POLL_SECONDS = 0.5


class KernelPool:
    """Runs up to `size` notebooks at a time, and kills all their kernels after an error or Ctrl-C.

    Parameters
    ----------
    size : int
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._directory = Path()  # of the progress files and the entry locks, during `run_tasks`
        self._processes: dict[str, Any] = {}  # of the running kernels, by notebook name
        self._printed_messages: set[str] = set()
        self._stopped = threading.Event()

    def run_tasks[Key, Output](
        self, tasks: Mapping[Key, Callable[[KernelPool], Output]]
    ) -> dict[Key, Output]:
        """Call each task with this pool, starting them in order.

        Parameters
        ----------
        tasks : mapping of key to callable

        Returns
        -------
        dict
            The output of each task. If one raises an exception, the others are stopped, and that
            exception is raised once every kernel has ended.
        """
        errors: list[Exception] = []

        def run_task(task: Callable[[KernelPool], Output]) -> Any:
            try:
                return None if errors else task(self)
            except Exception as error:
                errors.append(error)
                raise

        with (
            tempfile.TemporaryDirectory() as directory,
            tqdm(bar_format="[{elapsed}] {desc}", leave=False, disable=None) as bar,
            ThreadPoolExecutor(self.size) as executor,
        ):
            self._directory = Path(directory)
            try:
                futures = {key: executor.submit(run_task, task) for key, task in tasks.items()}
                while (
                    wait(futures.values(), _POLL_SECONDS, FIRST_EXCEPTION).not_done and not errors
                ):
                    bar.set_description_str(self._format_progress())
                if errors:
                    raise errors[0]
            finally:
                self._stopped.set()
                executor.shutdown(wait=False, cancel_futures=True)
                for process in self._processes.copy().values():
                    process.kill()
        return {key: future.result() for key, future in futures.items()}

    def execute_notebook(self, path: Path, executed: Path, parameters: dict[str, Any]) -> None:
        """Execute a notebook through papermill. Call it from a task of `run_tasks`.

        Parameters
        ----------
        path, executed : Path
            The notebook, and the destination of its executed copy.
        parameters : dict
        """
        try:
            papermill.execute_notebook(
                path,
                executed,
                parameters,
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=self._make_manager_class(path.stem),
                on_cell_executed=self._print_warnings,
                extra_arguments=["--log-level=CRITICAL"],  # shutdown can log an interrupt
            )
        finally:
            self._processes.pop(path.stem, None)

    def print_message(self, text: str) -> None:
        """Write `text` to standard error above the progress line, unless it was written before."""
        if text not in self._printed_messages:
            self._printed_messages.add(text)
            tqdm.write(text, sys.stderr)

    def _print_warnings(self, cell: NotebookNode, **_: Any) -> None:
        if DEMONSTRATION_TAG not in cell.metadata.get("tags", ()):
            for output in cell.outputs:
                if output.get("name") == "stderr":
                    self.print_message(output.text.rstrip())

    def _format_progress(self) -> str:
        return " | ".join(
            f"{name}: {(self._directory / name).read_text('utf-8') or 'running'}"
            for name in self._processes.copy()
        )

    def _make_manager_class(self, name: str) -> type[AsyncKernelManager]:
        pool, progress_file = self, self._directory / name
        progress_file.touch()
        environment = os.environ | {PROGRESS_FILE_VARIABLE: str(progress_file)}
        if self.size > 1:
            environment[LOCK_DIRECTORY_VARIABLE] = str(self._directory)

        class KernelManager(AsyncKernelManager):
            """Start the running interpreter's kernel, whatever kernels are installed."""

            @default("kernel_spec_manager")
            def _make_empty_spec_manager(self) -> KernelSpecManager:
                return KernelSpecManager(kernel_dirs=[])

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                await super().start_kernel(**options, env=environment)
                pool._processes[name] = self.provisioner.process  # type: ignore[union-attr]
                if pool._stopped.is_set():
                    pool._processes[name].kill()

        return KernelManager
