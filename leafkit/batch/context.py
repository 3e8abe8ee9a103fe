"""The context object through which a notebook evaluates methods and saves figures."""

import io
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import display
from matplotlib.figure import Figure
from PIL import Image

from leafkit._io import (
    RUN_RECORD_NAME,
    check_destination,
    find_roots,
    relativize_paths,
    stage_files,
    write_csv,
)
from leafkit.batch.manifest import (
    FIGURES_KIND,
    choose_output_directory,
    get_display_name,
    get_source_directory,
    list_notebook_files,
    read_record,
    resolve_input_path,
    resolve_source,
    select_unrecorded,
    write_record,
)
from leafkit.batch.methods_text import format_methods
from leafkit.data.catalog import load_catalog
from leafkit.data.synthetic import is_synthetic
from leafkit.errors import InputError, UnsupportedError
from leafkit.models.method import METHODS, get_method
from leafkit.show.style import escape_mathtext, use_style
from leafkit.study.evaluation import Result, evaluate
from leafkit.study.halves import SharedHalves
from leafkit.study.images import (
    ImageSet,
    ImageSettings,
    choose_default_resolution,
    compute_catalog_fingerprint,
    open_images,
)

_LIBRARIES = ("leafkit", "numpy", "scipy", "scikit-learn", "numba", "pillow", "matplotlib")
_FORMATS = ("png", "pdf", "svg")
_PNG_DPI, _PRINT_DPI, _SCREEN_DPI = 130, 300, 90
_TRUETYPE = 42  # journals refuse Matplotlib's default Type 3 fonts
_FOOTER_CHARACTERS_PER_INCH = 16
_FOOTER_IF_CHANGED = ("penalty", "step", "levels", "C", "gamma", "threshold", "n_centres", "side")
_FOOTER_TEMPLATES = {
    "resolution": "{} px",
    "n_atoms": "{} atoms",
    "n_batches": "{} batches",
    "n_words": "{} words",
    "min_images": "at least {} images a class",
    "repeats": "{} splits",
}


@dataclass(frozen=True)
class Profile:
    """Default sizes of a run. `thresholds` replaces the paper's minimum class sizes."""

    repeats: int
    max_resolution: int
    n_atoms: int
    n_batches: int
    synthetic_leaf_count: int
    thresholds: Mapping[int, int]


PROFILES = {
    "quick": Profile(3, 512, 256, 100, 400, {400: 50, 100: 25, 50: 12, 25: 8}),
    "paper": Profile(10, 1024, 1024, 1000, 7597, {}),
}


class NotebookContext:
    """A notebook's catalogue, settings and output directory, so that cells need not repeat them.

    Parameters
    ----------
    data : str or Path
        A directory, a table or "synthetic".
    profile : {"quick", "paper"}
        Supplies each setting that is None.
    out : str or Path
        The directory that figures are written to.
    repeats, resolution, n_atoms, n_batches, prepare, leaves, segmenter, seed, jobs, scheduler
        As in `leafkit.evaluate`.
    share_codebooks : bool
        Whether `evaluate` nests its splits in `SharedHalves` of the collection.
    synonyms, encoding
        As in `leafkit.load_catalog`.
    footer, show_published : bool
        Whether figures state their settings, and show the papers' values.
    **method_settings
        Such as `penalty` or `C`. `evaluate` passes each to the named methods that have it.
    formats : str
        Further file formats, such as "pdf" or "pdf,svg". A PNG is always written.

    Attributes
    ----------
    catalog : DataFrame
    halves : SharedHalves or None
    """

    def __init__(
        self,
        data: str | Path = "synthetic",
        profile: str = "quick",
        out: str | Path = "figures",
        *,
        synonyms: str | Path | None = None,
        encoding: str | None = None,
        repeats: int | None = None,
        resolution: int | None = None,
        n_atoms: int | None = None,
        n_batches: int | None = None,
        prepare: bool = True,
        leaves: str = "largest",
        segmenter: str | None = None,
        seed: int = 0,
        jobs: int = -1,
        scheduler: str | None = None,
        share_codebooks: bool = True,
        formats: str = "png",
        footer: bool = True,
        show_published: bool = True,
        **method_settings: Any,
    ) -> None:
        if profile not in PROFILES:
            raise InputError(f"the profile must be {' or '.join(PROFILES)}, not {profile!r}")
        self.formats = {"png", *formats.replace(",", " ").lower().split()}
        if self.formats - set(_FORMATS):
            raise InputError(f"formats must be among {', '.join(_FORMATS)}, not {formats!r}")
        sizes = PROFILES[profile]
        self.source, self.profile = resolve_source(resolve_input_path(data)), profile
        self.out = choose_output_directory(out, self.source)
        self.catalog = load_catalog(
            f"synthetic:{sizes.synthetic_leaf_count}" if data == "synthetic" else self.source,
            synonyms=synonyms and resolve_input_path(synonyms),
            encoding=encoding,
        )
        read_record(self.out, self.source)
        if not (self.out / RUN_RECORD_NAME).exists():
            check_destination(self.out / RUN_RECORD_NAME, kind=FIGURES_KIND)
        self.synthetic = is_synthetic(self.catalog["path"].iloc[0])
        self.repeats = sizes.repeats if repeats is None else repeats
        self.n_atoms = sizes.n_atoms if n_atoms is None else n_atoms
        self.n_batches = sizes.n_batches if n_batches is None else n_batches
        if resolution is None:
            resolution = min(sizes.max_resolution, choose_default_resolution(self.catalog))
        self.resolution, self.prepare, self.seed = resolution, prepare, seed
        self.jobs, self.scheduler = jobs, scheduler
        self.leaves, self.segmenter = leaves, segmenter
        self._summaries: dict[str, list[dict[str, Any]]] = {}
        self.footer, self.show_published = footer, show_published
        self.method_settings = {"n_atoms": self.n_atoms, "n_batches": self.n_batches}
        self.method_settings |= {k: v for k, v in method_settings.items() if v is not None}
        if leaves == "all":  # one row for each leaf, so that subset rules count leaves
            self.catalog = self.open_images().catalog.drop(columns=["content", "flags"])
        self.halves = None
        if share_codebooks:
            self.halves = SharedHalves(self.catalog, self.rank, self.image_settings)
        use_style()

    @property
    def rank(self) -> str:
        """The column to predict: `family`, or `label` if only the labels vary."""
        family_count, label_count = self.catalog[["family", "label"]].nunique()
        return "label" if family_count == 0 or family_count == 1 < label_count else "family"

    @property
    def image_settings(self) -> ImageSettings:
        """How this context loads images."""
        return ImageSettings(
            self.resolution, self.prepare, leaves=self.leaves, segmenter=self.segmenter
        )

    def select_published[Value](self, value: Value) -> Value | None:
        """Return a paper's `value` for a figure, or None if `show_published` is off."""
        return value if self.show_published else None

    def get_threshold(self, published: int) -> int:
        """Return the profile's value for `published`, a minimum class size of the paper."""
        return PROFILES[self.profile].thresholds.get(published, published)

    def evaluate(self, catalog: pd.DataFrame | None = None, **options: Any) -> Result:
        """Call `leafkit.evaluate` with this context's settings.

        Parameters
        ----------
        catalog : DataFrame, optional
            A subset to use instead of the whole catalogue.
        **options
            Further keywords of `leafkit.evaluate`. They override the context's.

        Returns
        -------
        Result
        """
        names = (
            "repeats",
            "resolution",
            "prepare",
            "leaves",
            "segmenter",
            "seed",
            "jobs",
            "scheduler",
            "halves",
        )
        settings = {name: getattr(self, name) for name in names}
        if isinstance(method := options.get("method", "paper"), str):
            settings |= self.select_settings(method)
        settings |= options
        return evaluate(self.catalog if catalog is None else catalog, **settings)

    def select_settings(self, method: str) -> dict[str, Any]:
        """Return those of this context's method settings that the named `method` has."""
        supported = get_method(method).get_settings()
        return {name: value for name, value in self.method_settings.items() if name in supported}

    def open_images(self, catalog: pd.DataFrame | None = None) -> ImageSet:
        """Open `catalog`, by default the whole collection, with this context's settings."""
        rows = self.catalog if catalog is None else catalog
        return open_images(rows, self.image_settings, jobs=self.jobs)

    @contextmanager
    def skip_if_unsupported(self, *figures: str) -> Iterator[None]:
        """Catch an UnsupportedError in the block, and report `figures` as skipped."""
        try:
            yield
        except UnsupportedError as error:
            event = {"skipped": dict.fromkeys(figures, str(error))}
            text = f"Skipped {', '.join(figures)}: {error}"
            display.display({"text/plain": text}, raw=True, metadata={"leafkit": event})

    @staticmethod
    def make_table(rows: list[dict] | pd.DataFrame) -> pd.DataFrame:
        """Return `rows` as a DataFrame; raise UnsupportedError if there are none."""
        if not len(rows):
            raise UnsupportedError("the collection supports none of its experiments")
        return pd.DataFrame(rows)

    def save_figure(
        self, name: str, figure: Any, table: pd.DataFrame | None, *results: Result
    ) -> None:
        """Display a figure, and write it to the output directory with its data.

        Parameters
        ----------
        name : str
            The file name, without a suffix.
        figure : Figure or Axes
        table : DataFrame or None
            The plotted numbers, written as CSV.
        *results : Result
            Their settings are stated in the footer. Without any, the context's are.
        """
        figure = figure if isinstance(figure, Figure) else figure.figure
        width = int(_FOOTER_CHARACTERS_PER_INCH * figure.get_figwidth())
        footer = textwrap.fill(self.format_footer(*results), width)
        if self.footer:
            figure.text(0.005, -0.005, escape_mathtext(footer), size=7.5, color="0.35", va="top")
        plt.close(figure)
        with stage_files(self.out, kind=FIGURES_KIND, exclusive=True) as stage:
            record = read_record(self.out, self.source)
            if not (self.out / RUN_RECORD_NAME).exists():
                write_record(stage.directory, record)
            for suffix in self.formats:
                _write_figure(figure, stage.directory / f"{name}.{suffix}")
            if table is not None:
                write_csv(self._relativize_table(table).round(6), stage.directory / f"{name}.csv")
            earlier = list_notebook_files(self.out, record, record["notebooks"])
            if select_unrecorded({self.out / RUN_RECORD_NAME}):  # the directory predates manifests
                earlier |= {self.out / f"{name}.{suffix}" for suffix in ("csv", *self.formats)}
            stage.unverified = select_unrecorded(earlier)
        image = display.Image(
            self.out / f"{name}.png", width=int(_SCREEN_DPI * figure.get_figwidth())
        )
        event = {"saved": name, "run": self.metadata}
        self._summaries[name] = [result.to_dict() for result in results]
        if summaries := [*each for each in self._summaries.values()]:
            event["methods"] = format_methods(summaries, self.metadata["versions"])
        display.display(image, metadata={"leafkit": event})

    def _relativize_table(self, table: pd.DataFrame) -> pd.DataFrame:
        cells = [*table.index, *table.select_dtypes(exclude="number").to_numpy().ravel()]
        directory = get_source_directory(self.source)
        roots = find_roots(self.catalog["path"], directory) + find_roots(cells, directory)
        return relativize_paths(table, roots)

    def format_footer(self, *results: Result) -> str:
        """Return one line that states the data, settings and split protocol of `results`."""
        settings = [result.to_dict() for result in results] or [{"resolution": self.resolution}]
        settings = [each | each.get("encoder", {}) for each in settings]
        source = "synthetic herbarium" if self.synthetic else get_display_name(self.source)
        parts = [f"Data: {source} ({self.metadata['fingerprint'][:8]})", f"profile {self.profile}"]
        for name, template in _FOOTER_TEMPLATES.items():
            values = sorted({each[name] for each in settings if name in each})
            if values == [1] and name == "repeats":
                parts.append("1 split")
            elif len(values) > 2:
                parts.append(template.format(f"{values[0]} to {values[-1]}"))
            elif values and values != [1]:
                parts.append(template.format(" or ".join(map(str, values))))
        parts += dict.fromkeys(text for result in results for text in _list_changes(result))
        protocols = dict.fromkeys(result.protocol for result in results)
        if len(protocols) > 1:
            protocols = dict.fromkeys(result.plan.protocol.short_text for result in results)
        parts += [" or ".join(protocols), "" if self.prepare else "not prepared"]
        if shared := [each["shared_codebook"] for each in settings if each.get("shared_codebook")]:
            parts.append("shared codebooks" + ("" if len(shared) == len(settings) else " in part"))
        if excluded_count := len({*result.left_out["path"] for result in results}):
            parts.append(f"images left out: {excluded_count}")
        parts += [f"seed {self.seed}", f"leafkit {version('leafkit')}"]
        return " · ".join(filter(None, parts))

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The settings, data fingerprint and library versions that reproduce the run."""
        names = ("profile", "repeats", "resolution", "n_atoms", "n_batches", "prepare", "seed")
        return {
            **{name: getattr(self, name) for name in names},
            **self.method_settings,
            "share_codebooks": self.halves is not None,
            "n_images": len(self.catalog),
            "fingerprint": compute_catalog_fingerprint(self.catalog),
            "versions": {name: version(name) for name in _LIBRARIES},
        }

    def __repr__(self) -> str:
        return f"{len(self.catalog):,} images · {self.format_footer()}"


def _list_changes(result: Result) -> list[str]:
    """Return "name value" for each `_FOOTER_IF_CHANGED` setting that is not its default."""
    if result.method.name not in METHODS:
        return []
    settings, defaults = result.method.get_settings(), get_method(result.method.name).get_settings()
    names = [name for name in _FOOTER_IF_CHANGED if name in settings]
    return [f"{name} {settings[name]}" for name in names if settings[name] != defaults.get(name)]


def _write_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".png":
        with plt.rc_context({"pdf.fonttype": _TRUETYPE}):
            figure.savefig(path, dpi=_PRINT_DPI, bbox_inches="tight")
        return
    buffer = io.BytesIO()
    figure.savefig(buffer, format="tiff", dpi=_PNG_DPI, bbox_inches="tight")
    # A palette makes the file a third of the size.
    Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, 2).save(path)
