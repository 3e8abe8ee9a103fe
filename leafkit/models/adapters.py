"""Adapters through which a `Method` uses plain functions and any scikit-learn estimator."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from leafkit.errors import InputError
from leafkit.models.classifiers import SCORE_METHODS, is_builtin, protect_inputs
from leafkit.models.encoder import Encoder, to_sequence
from leafkit.preprocessing.pipeline import Leaf


class FunctionEncoder(Encoder):
    """An encoder that calls a function on each leaf. It has no fitted state.

    `Method` wraps functions itself, also at the start of a `Pipeline` or in a `FeatureUnion`.
    The function's results are not stored on disk, so an edit to it always takes effect.

    Parameters
    ----------
    function : callable
        Maps a `Leaf` to numbers, the same count for every leaf. They are flattened. It may be
        called from several threads.
    colour : bool
        Whether `function` reads `Leaf.colour`.
    """

    learns = False

    def __init__(self, function: Callable[[Leaf], Any], *, colour: bool = True) -> None:
        self.function = function
        self.colour = colour

    @property
    def needs_colour(self) -> bool:  # type: ignore[override]
        """The parameter `colour`."""
        return self.colour

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return `function(leaf)` as a float32 vector."""
        values = self.function(leaf)
        try:
            vector = np.asarray(values, np.float32).ravel()
        except TypeError, ValueError:
            vector = np.empty(0)
        if values is None or not vector.size:
            raise InputError(f"function must return a vector of numbers; got {values!r:.200}")
        return vector


class TransformerEncoder(Encoder):
    """An encoder that fits a scikit-learn transformer to the training leaves and their labels.

    The transformer receives a `LeafSequence`. An `Encoder` inside it, or code that iterates over
    its input, gets each `Leaf`. One that expects a matrix, such as `PCA`, gets a row of 32 x 32
    grey pixels for each leaf. Later steps of a `Pipeline` receive the previous step's output.

    Parameters
    ----------
    transformer : scikit-learn transformer, Pipeline or FeatureUnion

    Attributes
    ----------
    transformer_ : estimator
        The fitted clone.
    """

    supervised = True

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    @property
    def needs_colour(self) -> bool:  # type: ignore[override]
        """Whether any step may read `Leaf.colour`: scikit-learn's own do only through a `func`."""
        return any(
            step.needs_colour
            if isinstance(step, Encoder)
            else hasattr(step, "func") or not type(step).__module__.startswith("sklearn.")
            for step in list_estimators(self.transformer).values()
        )

    def fit(self, X: Sequence[Any], y: Any = None) -> Self:
        """Fit a clone of `transformer` to the images `X` and the (n_images,) classes `y`."""
        self.transformer_ = clone(self.transformer)
        self.transformer_.fit(to_sequence(X), y)
        return self

    def transform(self, X: Sequence[Any]) -> np.ndarray:
        """Return the float32 features of the images `X`, of shape (n_images, n_features)."""
        check_is_fitted(self)
        output = self.transformer_.transform(to_sequence(X))
        features = np.asarray(output.toarray() if sparse.issparse(output) else output, np.float32)
        if features.ndim != 2 or len(features) != len(X):
            raise InputError(
                f"{type(self.transformer).__name__}.transform returned shape {features.shape} "
                f"for {len(X)} images; expected one row for each image"
            )
        return features

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the features of one leaf, of shape (n_features,)."""
        return self.transform([leaf])[0]


def adapt_encoder(encoder: Any) -> Encoder:
    """Return `encoder` as an `Encoder`.

    Parameters
    ----------
    encoder : Encoder, scikit-learn transformer or function

    Returns
    -------
    Encoder
    """
    if isinstance(encoder, type):
        raise InputError(f"encoder must be an instance; write {encoder.__name__}()")
    if isinstance(encoder, Encoder):
        return encoder
    if hasattr(encoder, "fit") and hasattr(encoder, "transform"):
        return TransformerEncoder(_wrap_functions(encoder))
    if callable(encoder):
        return FunctionEncoder(encoder)
    raise InputError(f"encoder must be a function, or have fit and transform; got {encoder!r}")


def _wrap_functions(step: Any) -> Any:
    """Return a copy of `step` in which each function that receives leaves is an encoder."""
    if callable(step) and not hasattr(step, "fit"):
        return FunctionEncoder(step)
    step = copy(step)
    if hasattr(step, "steps"):
        (name, first_step), *later_steps = step.steps
        step.steps = [(name, _wrap_functions(first_step)), *later_steps]
    elif hasattr(step, "transformer_list"):
        step.transformer_list = [(name, _wrap_functions(x)) for name, x in step.transformer_list]
    return step


def check_classifier(classifier: Any) -> None:
    """Raise InputError unless `classifier` is an estimator whose class can give scores.

    Parameters
    ----------
    classifier : object
    """
    if isinstance(classifier, type):
        raise InputError(f"classifier must be an instance; write {classifier.__name__}()")
    # A meta-estimator may have these methods only after it is fitted, so look at its class too.
    if not any(hasattr(x, name) for x in (classifier, type(classifier)) for name in SCORE_METHODS):
        raise InputError(f"classifier must have {' or '.join(SCORE_METHODS)}; got {classifier!r}")


def list_estimators(estimator: Any) -> dict[str, Any]:
    """Return `estimator` and every estimator nested in it.

    Parameters
    ----------
    estimator : estimator

    Returns
    -------
    dict
        By the prefix of their parameters' names: "" for `estimator`, and "step__" for a step.
    """
    estimators = {"": estimator}
    for name, value in estimator.get_params().items():
        parent = estimators.get(name.removesuffix(name.rpartition("__")[2]))
        # A clone shares the contents of a `FrozenEstimator` with the original.
        if isinstance(value, BaseEstimator) and not isinstance(parent, FrozenEstimator):
            estimators[f"{name}__"] = value
    return estimators


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return an unfitted clone in which `seed` is each encoder's `random_state`, and each None one.

    Parameters
    ----------
    estimator : estimator
    seed : int

    Returns
    -------
    estimator
    """
    seeded = clone(estimator)
    for part in list_estimators(seeded).values():
        parameters = part.get_params(deep=False)
        if "random_state" in parameters and (
            isinstance(part, Encoder) or parameters["random_state"] is None
        ):
            part.set_params(random_state=seed)
        # A splitter is not an estimator, but `clone` has copied it.
        if getattr(parameters.get("cv"), "random_state", seed) is None:
            parameters["cv"].random_state = seed
    return seeded


def fit_classifier(
    template: Any, inputs: np.ndarray, labels: np.ndarray, groups: np.ndarray, jobs: int, seed: int
) -> Any:
    """Fit a clone of `template`, so that its scores have one column for each sorted class.

    Parameters
    ----------
    template : estimator
    inputs, labels, groups, jobs, seed
        As in `Method.fit_classifier`.

    Returns
    -------
    estimator
    """
    classifier = clone_with_seed(template, seed)
    for part in list_estimators(classifier).values():
        parameters = part.get_params(deep=False)
        if is_builtin(part) and "n_jobs" in parameters:
            part.set_params(n_jobs=jobs)
        if "decision_function_shape" in parameters:  # the same fit, with votes summed by class
            part.set_params(decision_function_shape="ovr")
    classifier.fit(protect_inputs(classifier, inputs), labels, **_route_groups(classifier, groups))
    if not np.array_equal(classes := getattr(classifier, "classes_", []), np.unique(labels)):
        raise InputError(
            f"{type(classifier).__name__}.classes_ must be the sorted training labels; "
            f"got {classes!r}"
        )
    return classifier


def _route_groups(classifier: Any, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return the keywords of `fit` that pass `groups` to a last step or to a search's splitter."""
    if hasattr(classifier, "steps"):
        name, last_step = classifier.steps[-1]
        return {f"{name}__{keyword}": groups for keyword in _route_groups(last_step, groups)}
    splitter = classifier.cv if hasattr(classifier, "refit") else None
    is_grouped_search = get_routing_for_object(splitter).consumes("split", ["groups"])
    takes_groups = is_grouped_search or has_fit_parameter(classifier, "groups")
    return {"groups": groups} if takes_groups else {}
