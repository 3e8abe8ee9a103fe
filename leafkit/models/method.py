"""`Method` (encoder, comparison and classifier), its fitted form `Model`, and the registry.

The command line imports this module for `METHODS`, so numerical libraries are imported lazily.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from leafkit.errors import InputError, UnsupportedError
lazy from leafkit.models.adapters import adapt_encoder, check_classifier, fit_classifier
lazy from leafkit.models.classifiers import RBF, KernelSVM, compute_class_scores
lazy from leafkit.models.settings import apply_settings, export_settings, list_settings

if TYPE_CHECKING:  # `dataclass` reads the annotations, which would trigger lazy imports
    import numpy as np

    from leafkit.models.attribution import Attribution
    from leafkit.models.encoder import Encoder
    from leafkit.preprocessing.pipeline import Leaf

#: Maps features (n, d) and (m, d) to a kernel or cost matrix (n, m).
type Compare = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: The factory of each named method. Its module is imported on first use.
METHODS = {
    "paper": "leafkit.models.sparse_coding:make_paper_method",
    "outline": "leafkit.models.shape:make_outline_method",
    "shape-context": "leafkit.models.shape:make_shape_context_method",
    "bag-of-words": "leafkit.models.bag_of_words:make_bag_of_words_method",
    "differences": "leafkit.models.bag_of_words:make_differences_method",
    "traits": "leafkit.models.traits:make_traits_method",
    "deep": "leafkit.models.deep:make_deep_method",
    "characters": "leafkit.models.characters:make_characters_method",
}


@dataclass(frozen=True)
class Method:
    """An unfitted pipeline for `evaluate`: an encoder, an optional comparison, and a classifier.

    Parameters
    ----------
    name : str
    encoder : Encoder, function or scikit-learn transformer
        Turns an image into a feature vector. A function maps one `Leaf`, with its colour, to a
        vector, and is wrapped in `FunctionEncoder`. A transformer, `Pipeline` or `FeatureUnion` is
        wrapped in `TransformerEncoder`, which defines its input.
    classifier : scikit-learn classifier or pipeline
        Its scores come from `decision_function`, or else `predict_proba`, and the highest is the
        prediction. If its `fit` takes `groups`, it receives the split's groups.
    compare : callable, optional
        Maps features (n, d) and (m, d) to a symmetric kernel or cost of shape (n, m). If given,
        the classifier receives an image's comparisons with the training images, not its features.

    Examples
    --------
    A random forest on features of your own:

    >>> import leafkit
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> def measure_leaf(leaf):
    ...     blade = leaf.image[leaf.mask]
    ...     return [leaf.mask.mean(), leaf.mask.shape[1], blade.mean(), blade.std()]
    >>> method = leafkit.Method("forest", measure_leaf, RandomForestClassifier(20))
    >>> result = leafkit.evaluate("synthetic:120", method=method, resolution=64, repeats=2, jobs=1)
    >>> result.accuracy > result.chance
    True
    """

    name: str
    encoder: Encoder
    classifier: Any
    compare: Compare | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoder", adapt_encoder(self.encoder))
        check_classifier(self.classifier)

    def get_settings(self) -> dict[str, Any]:
        """Return the value of each parameter of the encoder, the kernel and the classifier.

        Returns
        -------
        dict
            By the names that `replace_settings` and `evaluate` accept. If two components share a
            name, the later one's has a prefix, as in `classifier__penalty`. Parameters without
            effect are omitted, as are those that `evaluate` derives from `seed` and `jobs`.

        Examples
        --------
        >>> get_method("shape-context").get_settings()
        {'inner': True, 'C': 100.0}
        """
        return {each.name: each.value for each in list_settings(self) if each.is_listed}

    def replace_settings(self, **settings: Any) -> Method:
        """Return a copy with other values for some of `get_settings`.

        Parameters
        ----------
        **settings
            Values by name; text is parsed to the parameter's type. Any name may have the prefix
            `encoder__`, `compare__` or `classifier__`.

        Returns
        -------
        Method

        Raises
        ------
        InputError
            If a name is unknown, a value is invalid, or a setting would have no effect.

        Examples
        --------
        >>> method = get_method("paper").replace_settings(C="10", gamma=2)
        >>> method.classifier.C, method.compare
        (10.0, RBF(gamma=2.0))
        """
        return apply_settings(self, settings)

    def export_settings(self) -> dict[str, dict[str, Any]]:
        """Return `get_settings` for JSON, under "encoder" and "classifier" (with the kernel's)."""
        return export_settings(self)

    def fit_classifier(
        self, inputs: np.ndarray, labels: np.ndarray, groups: np.ndarray, jobs: int, seed: int = 0
    ) -> Any:
        """Fit a clone of the classifier.

        Parameters
        ----------
        inputs : ndarray of shape (n, n_features), or (n, n) with `compare`
        labels, groups : ndarray of shape (n,)
        jobs : int
            The thread count of leafkit's classifiers. Others keep their own `n_jobs`, which may
            affect their rounding.
        seed : int
            Replaces each `random_state` that is None.

        Returns
        -------
        estimator
        """
        return fit_classifier(self.classifier, inputs, labels, groups, jobs, seed)


@dataclass(frozen=True)
class Model:
    """A fitted `Method`.

    Attributes
    ----------
    encoder, classifier, compare
        As in `Method`, fitted.
    references : ndarray of shape (n_train, n_features)
        Features of the training images.
    """

    encoder: Encoder
    classifier: Any
    compare: Any
    references: np.ndarray

    @property
    def classes(self) -> list[str]:
        """Class names, in the order of the score columns."""
        return list(map(str, self.classifier.classes_))

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return scores (n, n_classes) for `features` (n, n_features); higher is likelier."""
        return compute_class_scores(self.classifier, self.compute_inputs(features))

    def compute_inputs(self, features: np.ndarray) -> np.ndarray:
        """Return the classifier's inputs: `features`, or their comparisons (n, n_train)."""
        return self.compare(features, self.references) if self.compare else features

    def compute_similarity(self, inputs: np.ndarray) -> np.ndarray:
        """Return the similarity (n, n_train) of classifier `inputs` to each training image."""
        if self.compare is None:
            return -self.classifier.compute_distances(inputs, self.references)
        return self.classifier.compute_kernel(inputs)

    @property
    def explains(self) -> bool:
        """Whether this model can draw heat maps."""
        return self.encoder.explains and hasattr(self._get_differentiable(), "compute_gradient")

    def score_leaves(self, leaves: Sequence[Leaf], taxon: str) -> np.ndarray:
        """Return the score of `taxon` for each leaf, of shape (n_leaves,)."""
        return self.compute_scores(self.encoder.transform(leaves))[:, self._get_class_index(taxon)]

    def compute_gradient(self, feature: np.ndarray, taxon: str) -> np.ndarray:
        """Return the gradient (n_features,) of the score of `taxon` at one feature vector."""
        if not self.explains:
            raise InputError("this method cannot draw heat maps")
        differentiable, index = self._get_differentiable(), self._get_class_index(taxon)
        if differentiable is self.classifier:
            return differentiable.compute_gradient(feature, index)
        weights = self.classifier.dual_coef_[index]
        return differentiable.compute_gradient(feature, self.references, weights)

    def compute_all_attributions(self, leaf: Leaf) -> list[Attribution]:
        """Attribute the score of each of `classes` to patches of `leaf`, encoding it once."""
        attribute, kernel = self.encoder.prepare_attribution(leaf), self._get_differentiable()
        if not isinstance(kernel, RBF):
            return [attribute(partial(self.compute_gradient, taxon=x)) for x in self.classes]
        gradients: list[np.ndarray] = []

        def get_gradient(index: int, feature: np.ndarray) -> np.ndarray:
            if not gradients:  # one pass over `references` serves every class
                weights = self.classifier.dual_coef_
                gradients.extend(kernel.compute_gradient(feature, self.references, weights))
            return gradients[index]

        return [attribute(partial(get_gradient, index)) for index in range(len(self.classes))]

    def compute_attribution(self, leaf: Leaf, taxon: str, **options: Any) -> Attribution:
        """Attribute the score of `taxon` to patches of `leaf`; `options` go to the encoder."""
        return self.encoder.attribute(leaf, lambda at: self.compute_gradient(at, taxon), **options)

    def _get_differentiable(self) -> Any:
        """Return the kernel or classifier that acts on the features, or None if unknown."""
        if not isinstance(self.classifier, KernelSVM):
            return None if self.compare else self.classifier
        kernel = self.classifier.kernel
        if self.compare:
            return self.compare if kernel == "precomputed" else None
        return RBF(self.classifier.gamma) if kernel == "rbf" else kernel

    def _get_class_index(self, taxon: str) -> int:
        if taxon not in self.classes:
            raise InputError(f"the model does not know {taxon}; it knows {', '.join(self.classes)}")
        return self.classes.index(taxon)


def get_method(method: str | Method) -> Method:
    """Return the named method with its default settings, or `method` itself if it is one.

    Parameters
    ----------
    method : str or Method

    Returns
    -------
    Method
    """
    if not isinstance(method, str):
        return method
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if not is_method_installed(method):
        raise UnsupportedError('deep needs its extra: in the checkout, pip install -e ".[deep]"')
    return resolve_name(METHODS[method])()


def is_method_installed(name: str) -> bool:
    """Return whether the dependencies of method `name` are installed.

    Parameters
    ----------
    name : str
        A key of `METHODS`.

    Returns
    -------
    bool
    """
    return name != "deep" or all(map(find_spec, ("torch", "transformers")))


def choose_default_method() -> str:
    """Return "deep" if its extra and its weights are available, and otherwise "traits"."""
    if not is_method_installed("deep"):
        return "traits"
    try:
        pin_revision(get_method("deep"))
    except UnsupportedError:
        logging.getLogger("leafkit").warning(
            "the weights of method deep can be neither found nor downloaded; using method traits"
        )
        return "traits"
    return "deep"


def pin_revision(method: Method) -> Method:
    """Return `method` with the revision of its pretrained network resolved, if it has one.

    Parameters
    ----------
    method : Method

    Returns
    -------
    Method
    """
    if not hasattr(method.encoder, "pin_revision"):
        return method
    return replace(method, encoder=method.encoder.pin_revision())
