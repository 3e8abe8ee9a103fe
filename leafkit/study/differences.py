"""The experiments of Deng et al. (2013), with a random selection of descriptors as a control."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from sklearn.decomposition import PCA

from leafkit.errors import InputError
from leafkit.features.sift import dense_sift
from leafkit.features.visual_words import find_nearest_centres
from leafkit.models.bag_of_words import PATCH_STEP, DifferenceEncoder, SaliencyClassifier
from leafkit.models.method import Method, get_method
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.comparison import compare_results
from leafkit.study.evaluation import Result

_PAIR_METHODS = ("typical", "discriminative", "discriminative, no SVM")
#: The paper's Table 2: accuracy in per cent on pairs of classes of Fifteen Scene.
PUBLISHED_SCENE_PAIRS = {
    ("Bedroom", "Office"): dict(zip(_PAIR_METHODS, (85.1, 89.5, 83.4), strict=True)),
    ("Suburb", "Highway"): dict(zip(_PAIR_METHODS, (90.3, 93.4, 94.2), strict=True)),
    ("Industrial", "TallBuilding"): dict(zip(_PAIR_METHODS, (85.5, 88.1, 87.8), strict=True)),
    ("Coast", "Mountain"): dict(zip(_PAIR_METHODS, (89.3, 91.5, 88.1), strict=True)),
}
#: The paper's Table 3: accuracy in per cent on all of Fifteen Scene, by assignment.
PUBLISHED_SCENE_CLASSES = {
    "hard": {"typical": 75.8, "discriminative": 78.3},
    "kernel": {"typical": 79.2, "discriminative": 83.7},
}


class CodebookSizes(NamedTuple):
    """The words of Fig. 6 and of a pair, a class's centres, and the most classes of Table 3."""

    word_counts: tuple[int, ...]
    pair_word_count: int
    n_centres: int
    class_count: int | None


#: By the profile of `leafkit figures`. Like its atoms, the words of "quick" are a quarter.
PROFILE_SIZES = {
    "quick": CodebookSizes((50, 100, 200), 250, 1000, 5),
    "paper": CodebookSizes((200, 400, 600, 800), 1000, 4000, None),
}


def make_codebook_methods(
    n_words: int = 800,
    *,
    n_centres: int = DifferenceEncoder.n_centres,
    threshold: float = DifferenceEncoder.threshold,
    **settings: Any,
) -> dict[str, Method]:
    """Make three methods that differ only in the descriptors that their words are learned from.

    Parameters
    ----------
    n_words, n_centres : int
        As in `DifferenceEncoder`.
    threshold : float
        The `u` above which a descriptor is selected.
    **settings
        Other parameters of `BagOfWordsEncoder`, or of the SVM.

    Returns
    -------
    dict of Method
        "typical" (all descriptors), "discriminative", and the control "random".
    """
    settings["n_words"] = n_words
    discriminative = get_method("differences").replace_settings(
        n_centres=n_centres, threshold=threshold, **settings
    )
    return {
        "typical": get_method("bag-of-words").replace_settings(**settings),
        "discriminative": discriminative,
        "random": discriminative.replace_settings(selection="random"),
    }


def make_pair_methods(n_words: int = 1000, **settings: Any) -> dict[str, Method]:
    """Make the methods of the paper's Table 2, which has two classes and no pyramid.

    Parameters
    ----------
    n_words : int
    **settings
        As in `make_codebook_methods`, except `levels`.

    Returns
    -------
    dict of Method
        Those of `make_codebook_methods`, and "discriminative, no SVM" and "random, no SVM", which
        use `SaliencyClassifier`.
    """
    methods = make_codebook_methods(n_words, levels=1, **settings)
    for name in ("discriminative", "random"):
        classifier = SaliencyClassifier(n_words)
        methods[f"{name}, no SVM"] = Method("saliency", methods[name].encoder, classifier)
    return methods


def sort_classes(labels: pd.Series) -> pd.Index:
    """Return the distinct classes, the largest first, and those of equal size by name.

    Parameters
    ----------
    labels : Series
        The class of each image.

    Returns
    -------
    Index
    """
    return labels.value_counts().sort_index().sort_values(ascending=False, kind="stable").index


def choose_pairs(labels: pd.Series, count: int = 2) -> list[tuple[str, str]]:
    """Choose the paper's pairs of scenes if they are present, or else pairs of the largest classes.

    Parameters
    ----------
    labels : Series
        The class of each image.
    count : int
        Maximum number of pairs of the largest classes.

    Returns
    -------
    list of tuple of str
    """
    names = sort_classes(labels)
    scene_pairs = [pair for pair in PUBLISHED_SCENE_PAIRS if set(pair) <= set(names)]
    return scene_pairs or list(zip(names[0 : 2 * count : 2], names[1::2], strict=False))


def evaluate_codebooks(
    evaluate: Callable[..., Result],
    methods: Mapping[str, Method],
    published: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Evaluate each method, and select the columns of `compare_results` that the figures use.

    Parameters
    ----------
    evaluate : callable
        Called as `evaluate(method=...)`.
    methods : mapping of str to Method
        The first is the baseline.
    published : mapping of str to float, optional
        Published accuracy of some of the methods.

    Returns
    -------
    DataFrame
        Indexed by "codebook". In per cent: `accuracy`, its `sd` (NaN with one split), `chance`, the
        paired `gain` with its interval from `low` to `high`, the descriptors `selected`,
        `published` and `published_gain`. Also `protocol` and `possibly_seen_species`.
    """
    results = {name: evaluate(method=method) for name, method in methods.items()}
    table = compare_results(results, index_names="codebook").rename(columns={"accuracy_sd": "sd"})
    table["selected"] = [100 * r.reported_values.get("selected_share", 1) for r in results.values()]
    table["published"] = pd.Series(published, dtype=float)
    table["published_gain"] = table["published"] - table["published"].iloc[0]
    columns = ["accuracy", "sd", "chance", "gain", "low", "high", "selected", "published"]
    return table[[*columns, "published_gain", "protocol", "possibly_seen_species"]]


class Selection:
    """What the method "differences" selected in the first split of a result with two classes.

    Parameters
    ----------
    result : Result

    Attributes
    ----------
    encoder : DifferenceEncoder
        As fitted in that split; it holds the centres, their `u_` and the objective.
    examples : dict of str to Leaf
        One test image of each class.
    """

    def __init__(self, result: Result) -> None:
        encoder, test = result.fits[0].encoder, result.plan.splits[0].test
        if not isinstance(encoder, DifferenceEncoder) or len(result.classes) != 2:
            received = f"{result.method.name} with {len(result.classes)}"
            raise InputError(f"result must be of differences with 2 classes, not {received}")
        self.encoder = encoder
        rows = {name: test[result.plan.labels[test] == name][0] for name in result.classes}
        self.examples = {name: result.images.load_leaf(row) for name, row in rows.items()}

    def score_patches(self, leaf: Leaf, label: str, step: int = PATCH_STEP) -> pd.DataFrame:
        """Give each patch of an image the `u` of the nearest centre of the image's class.

        Parameters
        ----------
        leaf : Leaf
        label : str
            The class of `leaf`.
        step : int
            Pixels between patches.

        Returns
        -------
        DataFrame
            `x`, `y` and `u` of each patch.
        """
        descriptors, positions = dense_sift(leaf.grey, step=step)
        in_class = self.encoder.centre_labels_ == label
        nearest = find_nearest_centres(descriptors, self.encoder.centres_[in_class])
        return pd.DataFrame(positions, columns=["x", "y"]).assign(
            u=self.encoder.u_[in_class][nearest]
        )

    def compute_histograms(self) -> pd.DataFrame:
        """Return each word's fraction of the votes in each example, of shape (n_words, 2)."""
        features = self.encoder.transform(list(self.examples.values()))
        votes = pd.DataFrame(features[:, : self.encoder.n_words].T, columns=list(self.examples))
        return (votes / votes.sum()).rename_axis("word")

    def project_codebook(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres (n, 2) and the words (n_words, 2) on the centres' principal axes."""
        pca = PCA(2, random_state=0).fit(self.encoder.centres_)
        return pca.transform(self.encoder.centres_), pca.transform(self.encoder.words_)
