"""Temperature scaling by grouped cross-validation within a training set, and its evaluation."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
lazy from sklearn.calibration import calibration_curve

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import count_workers
from leafkit.errors import InputError, UnsupportedError
from leafkit.models.probabilities import compute_probabilities
from leafkit.study.cross_validation import CrossValidation
from leafkit.study.evaluation import Result
from leafkit.study.folds import draw_folds
from leafkit.study.held_out import fit_held_out_temperature, score_folds

_BIN_COUNT = 10


def compute_reliability_curve(result: Result) -> pd.DataFrame:
    """Compare the top-1 probability with top-1 accuracy, over the test images of all splits.

    Each split is calibrated on its training set alone, as `train` calibrates a model.

    Parameters
    ----------
    result : Result

    Returns
    -------
    DataFrame
        For each non-empty tenth of the probability scale: the mean `confidence`, the fraction
        `right`, and the count of `tests`.
    """
    if result.fragment:
        raise InputError("the reliability curve needs whole test leaves, so fragment must be None")
    plan, confidences = result.plan, []
    runner = CrossValidation(result.method, plan, result.jobs)
    for repeat, fit in enumerate(result.fits):
        get_inputs = partial(runner.compute_training_inputs, repeat, fit.encoder)
        scores = score_training_folds(runner, repeat, get_inputs, fit.key)
        rows = plan.splits[repeat].train
        temperature = fit_held_out_temperature(scores, plan.labels[rows], plan.groups[rows])
        confidences.append(compute_probabilities(fit.scores, temperature).max(axis=1))
    confidence, is_correct = np.concatenate(confidences), result.predictions["position"] == 1
    accuracy, means = calibration_curve(
        is_correct, confidence, pos_label=True, n_bins=_BIN_COUNT, strategy="uniform"
    )
    bins = np.searchsorted(np.linspace(0, 1, _BIN_COUNT + 1)[1:-1], confidence)  # scikit-learn's
    counts = np.unique_counts(bins).counts
    return pd.DataFrame({"confidence": means, "right": accuracy, "tests": counts})


def compute_calibration_error(result: Result) -> float:
    """Return the expected calibration error: the weighted mean gap of the reliability curve.

    Parameters
    ----------
    result : Result

    Returns
    -------
    float
    """
    curve = compute_reliability_curve(result)
    return float(np.average(abs(curve["confidence"] - curve["right"]), weights=curve["tests"]))


def score_training_folds(
    runner: CrossValidation, repeat: int, get_inputs: Callable[[], np.ndarray], inputs_key: str
) -> np.ndarray:
    """Compute `score_folds` for the training images of one split, through the cache.

    Parameters
    ----------
    runner : CrossValidation
    repeat : int
        Index of the split.
    get_inputs : callable
        Returns `runner.compute_training_inputs`. It is called only on a cache miss.
    inputs_key : str
        The cache key of the split.

    Returns
    -------
    ndarray of shape (n_train, n_classes)
    """
    method, plan, rows = runner.method, runner.plan, runner.plan.splits[repeat].train
    labels, groups = plan.labels[rows], plan.groups[rows]
    if not (folds := draw_folds(labels, groups, plan.settings.seed)):
        raise UnsupportedError(
            f"calibration needs a class with more than one {plan.settings.keep_together} "
            "among the training images"
        )

    def compute_scores() -> Arrays:
        jobs, seed = count_workers(runner.jobs), plan.settings.seed
        return {"scores": score_folds(method, get_inputs(), labels, groups, folds, jobs, seed)}

    key = compute_key(score_training_folds, method, inputs_key)
    return get_or_compute(key, compute_scores)["scores"]
