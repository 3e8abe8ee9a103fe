"""Training of an `Identifier` on a whole reference collection, with validation and calibration."""

from dataclasses import asdict, fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leafkit._io import is_prepared_image
from leafkit._parallel import count_workers, map_parallel
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.data.images import encode_jpeg, resize_to_fit
from leafkit.errors import UnsupportedError
from leafkit.models.calibration import FALSE_ALARM_RATE
from leafkit.models.identifier import Identifier
from leafkit.models.metadata import ModelMetadata, Specimen, ValidationScore
from leafkit.models.method import Method, Model, choose_default_method, pin_revision
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.study.calibration import score_training_folds
from leafkit.study.cross_validation import CrossValidation
from leafkit.study.encoding import encode_leaves
from leafkit.study.evaluation import configure_method, evaluate
from leafkit.study.exclusions import format_flags
from leafkit.study.folds import draw_folds
from leafkit.study.fragments import TearingEncoder, supports_fragments
from leafkit.study.held_out import fit_held_out_temperature, is_ridge_method
from leafkit.study.images import ImageSettings, omit_encoding_failures, open_images
from leafkit.study.novelty import select_other_taxa
from leafkit.study.reliability import TrainingSet, fit_reliability
from leafkit.study.splitting import SplitPlan, SplitSettings, is_majority, plan_splits

_THUMBNAIL_SIDE = 160  # pixels
_RANKS_BELOW_ORDER = ("family", "genus", "species")


def train(
    catalog: CatalogSource,
    *,
    rank: str = "family",
    method: str | Method | None = None,
    min_images: int = 10,
    repeats: int = 3,
    resolution: int | None = None,
    prepare: bool = True,
    leaves: str = "largest",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    fragments: bool = True,
    keep_together: str | None = None,
    seed: int = 0,
    jobs: int = -1,
    **settings: Any,
) -> Identifier:
    """Train a model on every image of a collection, ignoring its train and test lists.

    The validation score and the calibration use species held out of training, or specimens if the
    classes have too few species; the model's summary says which.

    Parameters
    ----------
    catalog : DataFrame, str or Path
        A catalogue, or anything that `load_catalog` reads.
    method : str or Method, optional
        By default "deep" if it is available, and otherwise "traits". A model of your own `Method`
        can identify leaves, but cannot be saved.
    repeats : int
        The number of splits in the validation.
    prepare : bool
        Whether to segment and orient the training images. The model prepares unknown images if its
        training images were prepared, either here or earlier by `prepare_collection`.
    fragments : bool
        Whether to learn from one simulated fragment of each leaf too, which doubles the encoding
        time. It applies to "deep" and "traits", on prepared leaves.
    rank, min_images, resolution, leaves, segmenter, masks, keep_together, seed, jobs, **settings
        As in `evaluate`. The model records its segmenter, and applies it to unknown images.

    Returns
    -------
    Identifier

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog("synthetic").groupby("family").head(4).head(8)
    >>> model = leafkit.train(catalog, method="traits", min_images=4, resolution=64, jobs=1)
    >>> (prediction,) = model.identify(catalog["path"].iloc[0])
    >>> next(iter(prediction.suggestions)) == catalog["family"].iloc[0]
    True
    """
    catalog = assign_masks(load_catalog(catalog), masks).drop(columns="split", errors="ignore")
    pipeline = pin_revision(configure_method(method or choose_default_method(), settings))
    split_settings = SplitSettings(rank, min_images, repeats, None, keep_together, seed)
    colour = pipeline.encoder.needs_colour
    image_settings = ImageSettings(resolution, prepare, colour, leaves, segmenter)
    options: dict[str, Any] = {"resolution": resolution, "prepare": prepare, "leaves": leaves}
    validate = partial(evaluate, catalog, method=pipeline, segmenter=segmenter, **options)
    try:
        summary = validate(**asdict(split_settings), jobs=jobs).to_dict()
    except UnsupportedError:  # too few species to hold any out
        split_settings = replace(split_settings, keep_together=keep_together or "specimen")
        summary = validate(**asdict(split_settings), jobs=jobs).to_dict()

    has_prepared_images = prepare or is_majority(catalog["path"].map(is_prepared_image))

    def fit_model(subset: pd.DataFrame) -> tuple[CrossValidation, Model, np.ndarray | None]:
        single_split = replace(split_settings, repeats=1)
        plan = plan_splits(subset, single_split, image_settings, training_only=True, jobs=jobs)
        model, torn = (runner := CrossValidation(pipeline, plan, jobs)).fit_model(0), None
        if fragments and has_prepared_images and supports_fragments(pipeline):
            stored_leaves = plan.get_leaves(plan.splits[0].train)
            torn = encode_leaves(TearingEncoder(model.encoder), stored_leaves, jobs)
        return runner, model, torn

    runner, model, torn = omit_encoding_failures(fit_model, catalog)
    plan, images, rows = runner.plan, runner.plan.images, runner.plan.splits[0].train
    labels, groups = plan.labels[rows], plan.groups[rows]
    inputs = runner.compute_training_inputs(0, model.encoder, model.references)
    scores = score_training_folds(runner, 0, lambda: inputs, runner.compute_split_key(0))
    temperature = fit_held_out_temperature(scores, labels, groups)
    folds = draw_folds(labels, groups, seed)
    others = _encode_other_taxa(catalog, runner, model) if is_ridge_method(pipeline) else None
    data = TrainingSet(labels, groups, folds, inputs, scores / temperature, torn, others)
    reliability = fit_reliability(pipeline, model, data, count_workers(jobs))
    similarity = reliability.calibration.similarity[0]
    resolved = plan.export_settings()
    # A model is for sharing, so it holds file names without their directories.
    metadata = ModelMetadata(
        method=pipeline.name,
        **{k: resolved[k] for k in ("rank", "min_images", "resolution", "keep_together", "seed")},
        prepare=has_prepared_images,
        segmenter=images.settings.segmenter,
        orders=_map_orders(images.catalog, rank),
        synthetic=summary["synthetic"],
        temperature=temperature,
        similarity_threshold=float(np.quantile(similarity, FALSE_ALARM_RATE, method="lower")),
        validation=ValidationScore(*(summary[field.name] for field in fields(ValidationScore))),
        classes_left_out=plan.classes_left_out,
        left_out=[f"{Path(path).name}: {reason}" for path, reason in images.left_out.to_numpy()],
        leafkit_version=version("leafkit"),
        flagged=format_flags(images.catalog, rank),
    )
    make_specimen = partial(_make_specimen, plan)
    specimens = map_parallel(make_specimen, rows.tolist(), jobs=jobs, label="making thumbnails")
    return Identifier(model, metadata, specimens, reliability)


def _encode_other_taxa(
    catalog: pd.DataFrame, runner: CrossValidation, model: Model
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the features and groups of examples from the small classes, if there are enough."""
    plan, settings = runner.plan, runner.plan.settings
    # With leaves="all", a class of few images can have enough leaves to be learned.
    excluded = catalog[catalog[settings.rank].isin(plan.classes_left_out)]
    rows = select_other_taxa(excluded, settings.rank, settings.min_images, plan.images.catalog)

    def encode_rows(subset: pd.DataFrame) -> tuple[np.ndarray, np.ndarray] | None:
        images = open_images(subset, plan.images.settings, jobs=runner.jobs)
        if not images.leaves:
            return None
        features = encode_leaves(model.encoder, images.leaves, runner.jobs)
        return features, images.catalog["group"].to_numpy(str)

    return omit_encoding_failures(encode_rows, rows) if len(rows) else None


def _map_orders(catalog: pd.DataFrame, rank: str) -> dict[str, str] | None:
    """Return the order of each class of `rank` that has exactly one."""
    if rank not in _RANKS_BELOW_ORDER:
        return None
    pairs = catalog[[rank, "order"]].dropna().drop_duplicates()
    return dict(sorted(pairs.drop_duplicates(rank, keep=False).to_numpy().tolist()))


def _make_specimen(plan: SplitPlan, row: int) -> Specimen:
    leaf, record = plan.images.load_leaf(row), plan.images.catalog.iloc[row]
    thumbnail = resize_to_fit(leaf.grey if leaf.colour is None else leaf.colour, _THUMBNAIL_SIDE)
    species = "" if pd.isna(record["species"]) else record["species"]
    return Specimen(
        Path(record["path"]).name, species, str(plan.labels[row]), encode_jpeg(thumbnail)
    )
