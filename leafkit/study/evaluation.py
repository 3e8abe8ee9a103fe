"""`evaluate`, which cross-validates a method on a catalogue, and its `Result`."""

import logging
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from sklearn import metrics

from leafkit._cache import compute_key
from leafkit._parallel import count_workers, open_workers
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.data.synthetic import is_synthetic
from leafkit.errors import InputError
from leafkit.models.classifiers import KernelSVM
from leafkit.models.method import Method, Model, get_method, pin_revision
from leafkit.preprocessing.fragments import check_fraction
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.study.cross_validation import CrossValidation, SplitFit, has_shared_codebook
from leafkit.study.encoding import encode_leaves
from leafkit.study.exclusions import format_flags
from leafkit.study.fragments import score_torn_leaves
from leafkit.study.halves import SharedHalves
from leafkit.study.images import ImageSet, ImageSettings, omit_encoding_failures
from leafkit.study.splitting import SEEN_SPECIES_LABEL, SplitPlan, SplitSettings, plan_splits
from leafkit.study.subsets import PLURALS

logger = logging.getLogger("leafkit")

_MAX_LISTED_ENTRIES = 10  # of each list in the summary
_TOP_COUNT = 5  # the k of top-k accuracy


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The scores and fitted estimators of one evaluation.

    Attributes
    ----------
    accuracy, accuracy_sd : float
        Balanced accuracy (mean recall over classes): its mean and SD over splits, as fractions.
        With one split the SD is 0, and summaries omit it.
    chance, chance_sd : float
        The same with the classifier's training labels permuted, averaged over permutations.
    protocol : str
        What the splits kept together, with counts.
    possibly_seen_species : bool
        Whether test species may also be in training, at a rank above species. The score is then
        recognition of those species, not accuracy on new ones.
    classes : list of str
        Sorted class names.
    splits : DataFrame
        A row for each split: `repeat`, `accuracy`, `top5`, `chance`, `n_train`, `n_test`, and the
        encoder's `reported` values.
    predictions : DataFrame
        A row for each test of an image: `repeat`, `row` (in `images`), `path`, `actual`,
        `predicted`, `position` (rank of the actual class; 1 is correct) and `chance_guess` (the
        prediction under the first permutation). `leaf_index` follows `path` if `images` has it.
    scores : list of ndarray of shape (n_test, n_classes)
        For each split, in the order of `predictions`.
    images : ImageSet
        The images used.
    left_out : DataFrame
        The `path` and `reason` of each unusable or unlabelled image.
    classes_left_out : dict
        The reason for each excluded class.
    method : Method
    plan : SplitPlan
    fits : list of SplitFit
        Each split's fitted encoder and classifier; see `load_split_model`.
    jobs : int
        The run's thread count, which later analyses of the result use too.
    fragment : float or None
        The fraction of each test leaf that was kept, if the test leaves were torn.
    """

    accuracy: float
    accuracy_sd: float
    chance: float
    chance_sd: float
    protocol: str
    possibly_seen_species: bool
    classes: list[str]
    splits: pd.DataFrame
    predictions: pd.DataFrame
    scores: list[np.ndarray]
    images: ImageSet
    left_out: pd.DataFrame
    classes_left_out: dict[str, str]
    method: Method
    plan: SplitPlan
    fits: list[SplitFit]
    jobs: int
    fragment: float | None = None

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """Table of `repeat`, `actual`, `predicted`, `count`, and `share` of the actual class."""
        counts = [
            metrics.confusion_matrix(rows["actual"], rows["predicted"], labels=self.classes)
            for _, rows in self.predictions.groupby("repeat")
        ]
        levels = [self.splits["repeat"], self.classes, self.classes]
        index = pd.MultiIndex.from_product(levels, names=["repeat", "actual", "predicted"])
        shares = counts / np.sum(counts, axis=2, keepdims=True)
        table = pd.DataFrame({"count": np.ravel(counts), "share": shares.ravel()}, index)
        return table.reset_index()

    @property
    def reported_values(self) -> dict[str, float]:
        """The mean over splits of each of the encoder's `reported` values."""
        names = [name.rstrip("_") for name in self.method.encoder.reported]
        return self.splits[names].mean().to_dict()

    def confusion_matrix(self, repeat: int | None = None) -> pd.DataFrame:
        """Return shares, actual by predicted class, for split `repeat` or averaged over all."""
        table = self.confusion if repeat is None else self.confusion.query("repeat == @repeat")
        return table.pivot_table("share", "actual", "predicted").loc[self.classes, self.classes]

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and every setting behind them, as JSON-serialisable values."""
        return {
            **{n: getattr(self, n) for n in ("accuracy", "accuracy_sd", "chance", "chance_sd")},
            "top5": float(self.splits["top5"].mean()),
            **self.reported_values,
            "n_images": len(self.images.catalog),
            "n_files": self.images.catalog["path"].nunique(),
            "n_masks": sum(leaf.mask_path is not None for leaf in self.images.leaves),
            "n_left_out": len(self.left_out),
            "n_flagged": int((self.images.catalog["flags"] != "").sum()),
            "classes": self.classes,
            "synthetic": bool(is_synthetic(self.images.leaves[0].path)),
            "protocol": self.protocol,
            "possibly_seen_species": self.possibly_seen_species,
            "method": self.method.name,
            **self.plan.export_settings(),
            "fragment": self.fragment,
            "shared_codebook": has_shared_codebook(self.method, self.plan),
            **self.method.export_settings(),
            "split_accuracies": self.splits["accuracy"].tolist(),
            "left_out": self.left_out.to_dict("records"),
            "classes_left_out": self.classes_left_out,
            "flagged": format_flags(self.images.catalog, self.plan.settings.rank),
        }

    def __repr__(self) -> str:
        summary, settings = self.to_dict(), self.plan.settings
        plural, source = PLURALS[settings.rank], "synthetic " if summary["synthetic"] else ""
        caveat = f" ({SEEN_SPECIES_LABEL}, not accuracy on new ones)"
        unit = "images"
        if summary["n_files"] < summary["n_images"]:
            unit = f"leaves from {summary['n_files']:,} images"
        preparation = "prepared" if summary["prepare"] else "not prepared"
        if summary["segmenter"] != "classical":
            preparation += f" with segmenter {summary['segmenter']}"
        if summary["n_masks"]:
            preparation += f" ({summary['n_masks']:,} from mask files)"
        lines = [
            f"accuracy {format_percent(self.accuracy, self.accuracy_sd)}, chance "
            + format_percent(self.chance, self.chance_sd)
            + (caveat if self.possibly_seen_species else ""),
            f"{len(self.classes)} {plural}, {summary['n_images']:,} {source}{unit} at "
            f"{summary['resolution']} px, {preparation}; method {self.method.name}",
            f"{settings.repeats} {'splits' if settings.repeats > 1 else 'split'}: "
            f"{self.plan.protocol.description}{_format_tear(self.fragment)}; seed {settings.seed}",
        ]
        if summary["n_flagged"]:
            lines.append(f"flagged by preparation, and kept: {summary['n_flagged']:,} images")
            lines += _indent_entries(summary["flagged"], "the other classes are")
        reasons = pd.Series(self.classes_left_out, dtype=object)
        for reason, names in reasons.groupby(reasons).groups.items():
            lines.append(f"{plural} left out ({reason}): {', '.join(names)}")
        if entries := [f"{path}: {reason}" for path, reason in self.left_out.to_numpy()]:
            lines.append(f"images left out: {len(entries):,}")
            lines += _indent_entries(entries, "the rest are in `left_out`, and")
        return "\n".join(lines)


def evaluate(
    catalog: CatalogSource,
    *,
    rank: str = "family",
    method: str | Method = "paper",
    min_images: int = 10,
    repeats: int = 10,
    train_size: float | None = None,
    resolution: int | None = None,
    prepare: bool = True,
    leaves: str = "largest",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    keep_together: str | None = None,
    fragment: float | None = None,
    halves: SharedHalves | None = None,
    seed: int = 0,
    jobs: int = -1,
    scheduler: Any = None,
    **settings: Any,
) -> Result:
    """Train and test a method on repeated splits, fitting everything anew on each.

    Parameters
    ----------
    catalog : DataFrame, str or Path
        A catalogue, or anything that `load_catalog` reads.
    rank : {"family", "order", "genus", "species", "label"}
        The column to predict.
    method : str or Method
        A name in `METHODS`, or your own `Method`.
    min_images : int
        Classes with fewer images are excluded.
    repeats : int
        The number of splits.
    train_size : float or int, optional
        A fraction of each class, or a count of images per class. By default half, or the
        catalogue's own lists if it has a `split` column. Lists give one split, whatever `repeats`
        is. Rows on neither list are excluded.
    resolution : int, optional
        Longer side in pixels; by default 1,024, or the median size if that is smaller.
    prepare : bool
        Whether to segment, normalise and orient each leaf.
    leaves : {"largest", "all"}
        With "all", each leaf of an image is a row, and `min_images` counts leaves. The leaves of
        one image stay on one side of a split.
    segmenter : {"classical", "sam", "auto"}, optional
        By default "auto" if SAM and its weights are installed, and otherwise "classical".
    masks : str or Path, optional
        A directory of masks that replace the segmenter, named as their images are.
    keep_together : {"species", "genus", "family", "specimen"}, optional
        The unit that is never on both sides of a split. By default species, where they are known
        and `rank` is above them. Specimen gives the paper's random halves. With genus or family,
        a fractional `train_size` counts those, not images, as in the paper. Duplicates always
        stay together, and are excluded if their labels conflict.
    fragment : float, optional
        Tear each test leaf at a random angle, keep this fraction of its blade, and score it as
        `identify` would. `chance` remains that of the whole leaves.
    halves : leafkit.study.SharedHalves, optional
        Nest the splits in halves of a larger collection, and learn a sparse codebook from their
        training side, so that several experiments encode each leaf once. `leafkit figures` does so.
    seed : int
        One seed gives one result, whatever `jobs` is, and the same splits to every method.
    jobs : int
        The number of threads; -1 is every core.
    scheduler : str or distributed.Client, optional
        A Dask scheduler that does the work instead of this machine.
    **settings
        Names in `Method.get_settings`, such as `n_atoms=256` or `C=10`.

    Returns
    -------
    Result

    Examples
    --------
    >>> result = evaluate("synthetic:120", method="traits", resolution=64, repeats=2, jobs=1)
    >>> result.splits["repeat"].tolist()
    [0, 1]
    >>> result.accuracy > result.chance
    True
    """
    method = pin_revision(configure_method(method, settings))
    split_settings = SplitSettings(rank, min_images, repeats, train_size, keep_together, seed)
    image_settings = ImageSettings(
        resolution, prepare, method.encoder.needs_colour, leaves, segmenter
    )
    if masks is not None and not prepare:
        raise InputError("masks are applied by preparation, so prepare must be True")
    if fragment is not None:
        check_fraction(fragment)
    with open_workers(jobs, scheduler) as workers:

        def evaluate_rows(rows: pd.DataFrame) -> Result:
            make_plan = halves.plan_splits if halves else plan_splits
            plan = make_plan(rows, split_settings, image_settings, jobs=workers)
            fits = (runner := CrossValidation(method, plan, workers)).run_splits()
            if fragment is not None:
                fits = score_torn_leaves(runner, fits, fragment)
            result = _build_result(method, plan, fits, count_workers(jobs))
            protocol = result.protocol + _format_tear(fragment)
            return replace(result, fragment=fragment, protocol=protocol)

        return omit_encoding_failures(evaluate_rows, assign_masks(load_catalog(catalog), masks))


def load_split_model(result: Result, repeat: int = 0) -> Model:
    """Assemble the model of one split from its fitted estimators. Nothing is refitted.

    Parameters
    ----------
    result : Result
    repeat : int
        Index of the split.

    Returns
    -------
    Model
        Its `references`, the training features, are read from the cache or encoded again.
    """
    fit, plan = result.fits[repeat], result.plan
    features = encode_leaves(fit.encoder, plan.get_leaves(plan.splits[repeat].train), result.jobs)
    model = Model(fit.encoder, copy(fit.classifier), result.method.compare, features)
    if type(model.classifier) is KernelSVM and model.classifier.kernel != "precomputed":
        model.classifier.references_ = model.compute_inputs(features)
    return model


def compute_split_key(result: Result, repeat: int = 0) -> str:
    """Return a cache key for values derived from the model of split `repeat`.

    It covers the split as it ran, and the method's code as it is loaded now.

    Parameters
    ----------
    result : Result
    repeat : int
        Index of the split.

    Returns
    -------
    str
    """
    return compute_key(result.fits[repeat].key, result.method, load_split_model)


def configure_method(method: str | Method, settings: dict[str, Any]) -> Method:
    """Apply `settings` to the method, rejecting `random_state`, which `seed` derives.

    Parameters
    ----------
    method : str or Method
    settings : dict
        Parameter values by name.

    Returns
    -------
    Method
    """
    if "random_state" in settings:
        raise InputError(
            "random_state is derived from seed for each split; "
            f"pass seed={settings['random_state']!r} (--seed in commands) instead"
        )
    method = get_method(method).replace_settings(**settings)
    if method.encoder.learns and (state := method.encoder.get_params().get("random_state")):
        logger.warning("The encoder's random_state=%r is not used; pass seed instead.", state)
    return method


def format_percent(mean: float, sd: float = 0) -> str:
    """Format fractions as "72.1 ± 0.8%", or as "72.1%" if `sd` is 0.

    Parameters
    ----------
    mean : float
    sd : float

    Returns
    -------
    str
    """
    return f"{100 * mean:.1f} ± {100 * sd:.1f}%" if sd else f"{mean:.1%}"


def _build_result(method: Method, plan: SplitPlan, fits: list[SplitFit], jobs: int) -> Result:
    """Tabulate the predictions and the metrics of all splits."""
    classes, tables, rows = np.unique(plan.labels), [], []
    for repeat, (fit, (train, test)) in enumerate(zip(fits, plan.splits, strict=True)):
        actual, ranking = plan.labels[test], classes[np.argsort(-fit.scores, kind="stable")]
        position = (ranking == actual[:, None]).argmax(axis=1) + 1
        table = {"repeat": repeat, "row": test, "path": plan.images.catalog["path"].array[test]}
        if "leaf_index" in plan.images.catalog:
            table["leaf_index"] = plan.images.catalog["leaf_index"].array[test]
        table |= {"actual": actual, "predicted": ranking[:, 0], "position": position}
        tables.append(pd.DataFrame(table | {"chance_guess": classes[fit.chance_predictions]}))
        hits = pd.DataFrame({"accuracy": position == 1, "top5": position <= _TOP_COUNT})
        row = {"repeat": repeat, **hits.groupby(actual).mean().mean(), "chance": fit.chance}
        reported = {n.rstrip("_"): float(getattr(fit.encoder, n)) for n in fit.encoder.reported}
        rows.append(row | {"n_train": len(train), "n_test": len(test)} | reported)
    splits = pd.DataFrame(rows)
    means, sds = splits.mean(), splits.std().fillna(0)
    return Result(
        accuracy=float(means["accuracy"]),
        accuracy_sd=float(sds["accuracy"]),
        chance=float(means["chance"]),
        chance_sd=float(sds["chance"]),
        protocol=plan.protocol.full_text,
        possibly_seen_species=plan.protocol.possibly_seen_species,
        classes=classes.tolist(),
        splits=splits,
        predictions=pd.concat(tables, ignore_index=True),
        scores=[fit.scores for fit in fits],
        images=plan.images,
        left_out=plan.images.left_out,
        classes_left_out=plan.classes_left_out,
        method=method,
        plan=plan,
        fits=fits,
        jobs=jobs,
    )


def _format_tear(fragment: float | None) -> str:
    """Return the clause of the protocol that describes torn test leaves, if there are any."""
    return f"; test leaves torn to {fragment:.0%} of their area" if fragment else ""


def _indent_entries(entries: list[str], remainder: str) -> list[str]:
    """Indent the first entries, and say where the `remainder` are if there are more."""
    lines = [f"  {entry}" for entry in entries[:_MAX_LISTED_ENTRIES]]
    if len(entries) > len(lines):
        lines.append(f"  ... {remainder} in the output of --json")
    return lines
