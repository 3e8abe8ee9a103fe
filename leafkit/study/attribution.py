"""Heat maps of an evaluation's test leaves, and tests of their faithfulness to the model.

`Explainer` computes each leaf's attribution with a model that was not trained on it.
"""

import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import cv2
import numpy as np
import pandas as pd

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import map_parallel
from leafkit.data.images import read_image_size
from leafkit.data.synthetic import draw_leaf, is_synthetic
from leafkit.errors import UnsupportedError
from leafkit.models.attribution import Attribution
from leafkit.models.method import Model
from leafkit.preprocessing.loading import RESOLUTIONS
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.comparison import compute_mean_interval
from leafkit.study.enrichment import permute_labels
from leafkit.study.evaluation import Result, compute_split_key, load_split_model


@dataclass(frozen=True)
class Explanation:
    """The attribution of one taxon's score on one leaf.

    Attributes
    ----------
    leaf : Leaf
    attribution : Attribution
    taxon : str
        The class whose score is attributed.
    actual : str
        The leaf's class.
    predicted : str or None
        The class predicted in the first split that tests the leaf; None if no split does.
    """

    leaf: Leaf
    attribution: Attribution
    taxon: str
    actual: str
    predicted: str | None


class Explainer:
    """Explains each leaf of an evaluation with the model of the first split that tests it.

    A leaf is identified by its row in `result.images`. One that no split tests is explained with
    the first split's model.

    Parameters
    ----------
    result : Result

    Attributes
    ----------
    labels : ndarray of str, shape (n_images,)
        The class of each leaf.
    test_predictions : DataFrame
        Each tested leaf's first row of `result.predictions`, indexed by `row`, with the `score` of
        its actual class.
    """

    def __init__(self, result: Result) -> None:
        self.result, self.labels = result, result.plan.labels
        table, scores = result.predictions, np.concatenate(result.scores)
        actual_scores = scores[table.index, np.searchsorted(result.classes, table["actual"])]
        table = table.assign(score=actual_scores)
        self.test_predictions = table.drop_duplicates("row").set_index("row")
        self._load_split_model = lru_cache(2)(partial(load_split_model, result))
        self._fit_null_model = lru_cache(2)(self._fit_permuted_classifier)
        self._lock = threading.Lock()

    def load_model(self, row: int) -> Model:
        """Load the model that explains a leaf.

        Parameters
        ----------
        row : int

        Returns
        -------
        Model
        """
        return self.load_split_model(self._get_repeat(row))

    def load_split_model(self, repeat: int, *, shuffled: bool = False) -> Model:
        """Load the model of one split.

        Parameters
        ----------
        repeat : int
            Index of the split.
        shuffled : bool
            Whether to refit its classifier with the classes permuted among the training species.

        Returns
        -------
        Model
        """
        with self._lock:
            return (self._fit_null_model if shuffled else self._load_split_model)(repeat)

    def explain_leaf(self, row: int, taxon: str | None = None, **options: Any) -> Explanation:
        """Compute the attribution of one taxon's score on a leaf.

        Parameters
        ----------
        row : int
        taxon : str, optional
            By default the leaf's own class.
        **options
            For the encoder's `attribute`, such as `paper=True`.

        Returns
        -------
        Explanation
        """
        leaf, actual = self.result.images.load_leaf(row), str(self.labels[row])
        attribution = self.load_model(row).compute_attribution(leaf, taxon or actual, **options)
        predicted = self.test_predictions["predicted"].get(row)
        return Explanation(leaf, attribution, taxon or actual, actual, predicted)

    def explain_leaves(self, rows: Sequence[int], **options: Any) -> list[Explanation]:
        """Call `explain_leaf` for each leaf and its own class, in parallel.

        Parameters
        ----------
        rows : sequence of int
        **options
            As in `explain_leaf`.

        Returns
        -------
        list of Explanation
        """
        return self.map_rows(partial(self.explain_leaf, **options), rows, "computing maps")

    def explain_top_classes(self, row: int, count: int = 4) -> list[tuple[Explanation, float]]:
        """Explain the highest-scoring classes of one leaf.

        Parameters
        ----------
        row : int
        count : int
            The number of classes.

        Returns
        -------
        list of (Explanation, float)
            Each class's explanation and score, in descending order of score.
        """
        model, leaf = self.load_model(row), self.result.images.load_leaf(row)
        scores = pd.Series(model.compute_scores(model.encoder.transform([leaf]))[0], model.classes)
        return [(self.explain_leaf(row, str(k)), v) for k, v in scores.nlargest(count).items()]

    def select_best_rows(self, per_class: int = 2) -> pd.DataFrame:
        """Select each class's highest-scoring test leaves of the first split.

        Parameters
        ----------
        per_class : int
            The number of leaves of each class. They are of different species where possible.

        Returns
        -------
        DataFrame
            Indexed by `row` and sorted by class. Columns: path, actual, predicted, score.
        """
        table = self.test_predictions.query("repeat == 0").sort_values("score", ascending=False)
        rank_in_group = table.groupby(self.result.plan.groups[table.index]).cumcount()
        table = table.iloc[np.argsort(rank_in_group, kind="stable")]
        table = table.groupby("actual").head(per_class).sort_values("actual", kind="stable")
        return table[["path", "actual", "predicted", "score"]]

    def load_full_size_image(self, row: int) -> np.ndarray:
        """Load a leaf as the model saw it, but at the resolution of its source file.

        Parameters
        ----------
        row : int

        Returns
        -------
        ndarray of uint8, shape (height, width)
        """
        leaf, settings = self.result.images.leaves[row], self.result.images.settings
        side = int(np.clip(max(read_image_size(leaf.path)), settings.resolution, RESOLUTIONS[-1]))
        return leaf.load_at_resolution(side).grey

    def map_rows[T](self, function: Callable[[int], T], rows: Sequence[int], label: str) -> list[T]:
        """Call `function` on each row in parallel, grouped by split to limit the models in memory.

        Parameters
        ----------
        function : callable
        rows : sequence of int
        label : str
            The text of the progress bar.

        Returns
        -------
        list
            The return values, in the order of `rows`.
        """
        sorted_rows = sorted(rows, key=self._get_repeat)
        values = map_parallel(function, sorted_rows, jobs=self.result.jobs, label=label)
        return list(map(dict(zip(sorted_rows, values, strict=True)).__getitem__, rows))

    def measure_rows(
        self,
        function: Callable[..., Arrays],
        rows: Sequence[int],
        label: str,
        repeat: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Tabulate `function(self, row, repeat, **options)` for each leaf, through the cache.

        Parameters
        ----------
        function : callable
            Returns columns of equal length by name.
        rows : sequence of int
        label : str
            The text of the progress bar.
        repeat : int, optional
            Index of the split; by default the first that tests each leaf.
        **options
            Further keywords of `function`.

        Returns
        -------
        DataFrame
            Those columns after `repeat` and the leaf's `row`, class (`actual`) and `group`.
        """
        code_key = compute_key(function, Explainer, options)
        get_split_key = cache(partial(compute_split_key, self.result))

        def measure_row(row: int) -> pd.DataFrame:
            split = self._get_repeat(row) if repeat is None else repeat
            leaf, actual = self.result.images.leaves[row], self.labels[row]
            key = compute_key(code_key, get_split_key(split), leaf.data_key, actual)
            columns = get_or_compute(key, partial(function, self, row, split, **options))
            identifiers = {"repeat": split, "row": row, "actual": actual}
            return pd.DataFrame({**identifiers, "group": self.result.plan.groups[row], **columns})

        return pd.concat(self.map_rows(measure_row, rows, label), ignore_index=True)

    def _sample_rows(self, per_class: int) -> list[int]:
        seed = self.result.plan.settings.seed % 2**32
        sample = self.test_predictions.sample(frac=1, random_state=seed)
        return sample.groupby("actual").head(per_class).index.tolist()

    def _fit_permuted_classifier(self, repeat: int) -> Model:
        model, plan = self._load_split_model(repeat), self.result.plan
        train, rng = plan.splits[repeat].train, np.random.default_rng([plan.settings.seed, repeat])
        labels = permute_labels(plan.labels[train], plan.groups[train], rng)
        inputs = model.compute_inputs(model.references)
        classifier = self.result.method.fit_classifier(inputs, labels, plan.groups[train], 1)
        return replace(model, classifier=classifier)

    def _get_repeat(self, row: int) -> int:
        return int(self.test_predictions["repeat"].get(row, 0))


def run_removal_test(
    explainer: Explainer, per_class: int = 4, counts: Sequence[int] = (5, 10, 20, 40)
) -> pd.DataFrame:
    """Measure the drop in the actual class's score when top or random patches are blurred.

    A larger drop for top patches shows that the maps are faithful to the model. It does not show
    that the model knows anything, so the test is repeated with a classifier fitted to classes that
    were permuted among the training species.

    Parameters
    ----------
    explainer : Explainer
    per_class : int
        The maximum number of random test leaves of each class.
    counts : sequence of int
        The numbers of patches to remove.

    Returns
    -------
    DataFrame
        One row for each number of `patches` and kind `removed` ("hottest", "random", and their
        "difference"): the number of `leaves`, and the `mean` drop over species with its 95%
        interval (`low`, `high`). `null_mean`, `null_low` and `null_high` are the same for the
        permuted classifier and its own maps.
    """
    rows, summaries = explainer._sample_rows(per_class), []
    for prefix, shuffled in (("", False), ("null_", True)):
        options: dict[str, Any] = {"counts": list(counts), "shuffled": shuffled}
        drops = explainer.measure_rows(_measure_drops, rows, "removing patches", **options)
        drops["difference"] = drops["hottest"] - drops["random"]
        intervals = {
            (count, kind, len(table)): compute_mean_interval(table.groupby("group")[kind].mean())
            for count, table in drops.groupby("patches")
            for kind in ("hottest", "random", "difference")
        }
        index = pd.MultiIndex.from_tuples(intervals, names=["patches", "removed", "leaves"])
        summaries.append(pd.DataFrame(list(intervals.values()), index).add_prefix(prefix))
    return pd.concat(summaries, axis=1).reset_index()


def run_planted_trait_test(
    explainer: Explainer, per_class: int = 15, count: int = 10
) -> pd.DataFrame:
    """Measure how often the top patches lie on the trait planted in each synthetic family.

    Parameters
    ----------
    explainer : Explainer
        For an evaluation of the synthetic herbarium; any other raises UnsupportedError.
    per_class : int
        The maximum number of random test leaves of each class.
    count : int
        The number of top patches of each leaf.

    Returns
    -------
    DataFrame
        Indexed by `taxon`. `found` is the fraction of top patches centred on the trait, `area` the
        trait's fraction of the leaf, and `leaves` the number of leaves that have the trait.
    """
    if not is_synthetic(explainer.result.images.leaves[0].path):
        raise UnsupportedError("needs the synthetic herbarium, whose traits are known")
    rows = explainer._sample_rows(per_class)
    table = explainer.measure_rows(_measure_trait, rows, "finding traits", count=count)
    groups = table[table["area"] > 0].rename(columns={"actual": "taxon"}).groupby("taxon")
    return groups.agg(found=("found", "mean"), area=("area", "mean"), leaves=("row", "size"))


def find_touching_patches(attribution: Attribution, mask: np.ndarray | None) -> np.ndarray:
    """Return whether each patch overlaps a mask.

    Parameters
    ----------
    attribution : Attribution
    mask : ndarray of bool, shape (height, width), or None
        None covers the whole image.

    Returns
    -------
    ndarray of bool, shape (n_patches,)
    """
    if mask is None:
        return np.ones(len(attribution.values), bool)
    sums = cv2.integral(mask.astype(np.uint8))
    left, top, right, bottom = attribution.get_boxes().T
    return sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left] > 0


def _measure_drops(
    explainer: Explainer, row: int, repeat: int, counts: list[int], shuffled: bool
) -> Arrays:
    """Compute one leaf's score drops for top patches, and for as many random ones on the leaf."""
    model, taxon = explainer.load_split_model(repeat, shuffled=shuffled), str(explainer.labels[row])
    leaf = explainer.result.images.load_leaf(row)
    attribution = model.compute_attribution(leaf, taxon)
    rng = np.random.default_rng(zlib.crc32(leaf.grey.tobytes()))
    order = rng.permutation(np.flatnonzero(find_touching_patches(attribution, leaf.mask)))
    removals = [*(top, order[: len(top)]) for top in map(attribution.find_top_patches, counts)]
    leaves = [leaf, *(_blur_patches(leaf, attribution, patches) for patches in removals)]
    scores = model.score_leaves(leaves, taxon)
    drops = scores[0] - scores[1:]
    return {"patches": np.array(counts), "hottest": drops[::2], "random": drops[1::2]}


def _measure_trait(explainer: Explainer, row: int, repeat: int, count: int) -> Arrays:
    """Compute the planted trait's fraction of one leaf's top patches, and of its area."""
    leaf, taxon = explainer.result.images.load_leaf(row), str(explainer.labels[row])
    attribution = explainer.load_split_model(repeat).compute_attribution(leaf, taxon)
    drawing = draw_leaf(explainer.result.images.leaves[row].path, max(attribution.shape))
    x, y = attribution.centers[attribution.find_top_patches(count)].astype(int).T
    hit_rate, area = drawing.trait[y, x].sum() / count, drawing.trait.sum() / drawing.mask.sum()
    return {"found": np.array([hit_rate]), "area": np.array([area])}


def _blur_patches(leaf: Leaf, attribution: Attribution, patches: np.ndarray) -> Leaf:
    """Remove the content of `patches` by blurring. Filling them with white would add edges."""
    mask = attribution.make_patch_mask(patches).astype(np.float32)
    weight = np.minimum(1, 2 * cv2.GaussianBlur(mask, (0, 0), attribution.size / 16))

    def blur_image(image: np.ndarray) -> np.ndarray:
        blurred = cv2.stackBlur(image, (2 * round(attribution.size) + 1,) * 2)
        return cv2.blendLinear(blurred, image, weight, 1 - weight)

    colour = None if leaf.colour is None else blur_image(leaf.colour)
    return replace(leaf, grey=blur_image(leaf.grey), colour=colour)
