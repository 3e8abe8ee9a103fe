"""Instant checks and hints for the exercises in the tutorials."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leafkit.features.sparse_coding import sparse_encode

_ROUNDING_ERROR = 0.005 + 1e-9  # of a fraction with two decimals, or a whole percentage


def _is_close(answer: Any, expected: float, rounding_count: int = 1) -> bool:
    """Test whether the scalar `answer` is `expected` within 1%, or `rounding_count` roundings."""
    tolerance = max(0.01 * abs(expected), rounding_count * _ROUNDING_ERROR)
    return np.ndim(answer) == 0 and abs(answer - expected) <= tolerance


def _normalize_text(text: str) -> str:
    """Ignore case, and the spaces and punctuation around `text`."""
    return text.strip(" .:()").casefold()


def _is_least_recognized(answer: str, matrix: Any) -> bool:
    recall = dict(zip(map(_normalize_text, matrix.index), np.diag(matrix), strict=True))
    return recall[_normalize_text(answer)] == min(recall.values())


def _is_most_distinctive_zone(answer: Any, zones: Any) -> bool:
    """Test whether the zone `answer` has the largest excess, exactly or in the printed table."""
    shares = zones.set_index(["band", "level"])[["share", "others"]]
    zone = tuple(map(_normalize_text, answer))
    excesses = (table["share"] - table["others"] for table in (shares, shares.round(2)))
    return len(zone) == 2 and any(np.isclose(excess[zone], excess.max()) for excess in excesses)


#: For each exercise: the correct letter, or a predicate on the answer and the notebook's context
#: values; and a hint.
_EXERCISES: dict[str, tuple[str | Callable[..., Any], str]] = {
    "1.1": (
        lambda answer, leaf: _is_close(answer, leaf.image[leaf.mask].mean()),
        "leaf.image[leaf.mask] picks the pixels on the leaf. Add .mean() to average them.",
    ),
    "1.2": (
        lambda answer, lengths: _is_close(answer, np.mean(lengths < 0.15)),
        "(lengths < 0.15) is true for each flat patch, and the mean of booleans is a fraction.",
    ),
    "1.3": (
        lambda answer, rows, atoms: 1 < sparse_encode(rows, atoms, answer).nnz / len(rows) < 3,
        "A higher penalty makes each code sparser. Try numbers between 0.15 and 1.",
    ),
    "2.1": (
        lambda answer, result: _is_close(answer, 1 / len(result.classes)),
        "A blind guess picks one of len(result.classes) families. Give a fraction, not per cent.",
    ),
    "2.2": (
        _is_least_recognized,
        "Find the palest cell on the diagonal, and type its family's name in quotes.",
    ),
    "2.3": ("b", "Is the species of a fossil likely to be in your reference collection?"),
    "3.1": (
        _is_most_distinctive_zone,
        'Subtract others from share in each row. Give a band and a level: ("interior", "apex").',
    ),
    "3.2": ("c", "Blurring anything does some harm. What is the fair comparison?"),
    "3.3": (
        lambda answer, whole, outline: _is_close(answer, whole.accuracy - outline.accuracy, 2),
        "Subtract outline.accuracy from result.accuracy.",
    ),
    "4.1": ("a", "Look at the clusters that go pale. How many colours do they hold?"),
    "4.2": (
        lambda answer, u: _is_close(answer, np.mean(u > 0.9)),
        "(u > 0.9) is true for each selected point, and the mean of booleans is a fraction.",
    ),
    "4.3": (
        lambda answer, table: (
            _normalize_text(str(answer)) == str(table.loc["discriminative", "low"] > 0).casefold()
        ),
        "Answer True only if the whole interval, from low to high, lies above zero.",
    ),
    "5.1": (
        lambda answer, catalog: answer == catalog["family"].value_counts().min(),
        'catalog["family"].value_counts() counts each family; .min() takes the smallest count.',
    ),
    "5.2": ("b", "What else, besides the leaf, would tell the two families apart?"),
    "5.3": (
        lambda answer, taxa: set(answer[0].suggestions) == set(taxa),
        "Call model.identify as above, adding candidates=shortlist inside the brackets.",
    ),
}


def check_answer(exercise: str, answer: Any, *context: Any) -> None:
    """Print whether an answer is correct, with a hint if it is missing or wrong.

    Parameters
    ----------
    exercise : str
        The tutorial's number and the exercise's, such as "2.1".
    answer : object
        The student's answer, or `...` if there is none yet.
    *context : object
        The values from which the exercise's predicate computes the expected answer.
    """
    solution, hint = _EXERCISES[exercise]
    try:
        is_correct = answer is not ... and (
            solution(answer, *context)
            if callable(solution)
            else _normalize_text(answer) == solution
        )
    except TypeError, ValueError, LookupError, AttributeError:  # an answer of the wrong type
        is_correct = False
    if not callable(solution):
        hint += " Type the letter in quotes."
    status = "Not answered yet." if answer is ... else "Not yet."
    print("Right!" if is_correct else f"{status} Hint: {hint}")
