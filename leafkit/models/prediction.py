"""`Prediction`, the result of an identification, and the summary of a batch of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
lazy import pandas as pd

from leafkit.models.attribution import Attribution
from leafkit.models.metadata import Specimen

_TOP_COUNT = 5  # the k of top-k accuracy


@dataclass(frozen=True)
class Prediction:
    """The identification of one leaf, or of several pooled leaves. A failed one has an `error`.

    A field that the model cannot compute is None or empty.

    Attributes
    ----------
    path : str
        The file's path, or "image N" for the Nth input if it has none. For pooled leaves, their
        specimen or directory.
    suggestions : dict of str to float
        The probability of each suggested taxon, in descending order.
    unfamiliar : bool
        Whether the image is unlike all training images, which makes `suggestions` unreliable.
    similar : tuple of Specimen
        The nearest training images, nearest first.
    flags : tuple of str
        The quality flags from preprocessing.
    picture : ndarray of uint8, shape (height, width), or None
        The prepared image, at a longer side of 512 pixels.
    attribution : Attribution or None
        The heat map of the first suggestion, if the method has heat maps.
    error : str
        Why the image was not identified.
    leaf_index : int or None
        The leaf's index in its image, from 0 in reading order. None for the largest leaf.
    probabilities : dict of str to float
        As `suggestions`, for every class or every candidate.
    candidates : tuple of str
        The taxa to which the suggestions were restricted, if any.
    taxon_set : tuple of str
        The conformal set: the most probable taxa, as many as `coverage` requires.
    coverage : float or None
        The intended fraction of such sets that contain the actual taxon.
    orders : dict of str to float
        The summed probability of each order, in descending order.
    taxon_orders : dict of str to str
        The order of each taxon.
    incomplete : bool or None
        Whether the leaf is torn or cut, and was therefore scored by the fragment classifier.
    another_taxon : bool or None
        Whether the leaf may belong to a taxon that the model lacks.
    shifted : bool or None
        Whether the batch is far from the training images, so that `taxon_set` was widened.
    actual : str
        The label from the input table, if any.
    seen_species : bool or None
        Whether the table's species is among the training images. None without a species.
    members : tuple of Prediction
        For pooled leaves, the prediction of each, including the failed ones.
    """

    path: str
    suggestions: dict[str, float]
    unfamiliar: bool = False
    similar: tuple[Specimen, ...] = ()
    flags: tuple[str, ...] = ()
    picture: np.ndarray | None = None
    attribution: Attribution | None = None
    error: str = ""
    leaf_index: int | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    candidates: tuple[str, ...] = ()
    taxon_set: tuple[str, ...] = ()
    coverage: float | None = None
    orders: dict[str, float] = field(default_factory=dict)
    taxon_orders: dict[str, str] = field(default_factory=dict)
    incomplete: bool | None = None
    another_taxon: bool | None = None
    shifted: bool | None = None
    actual: str = ""
    seen_species: bool | None = None
    members: tuple[Prediction, ...] = ()

    @property
    def best_taxon(self) -> str:
        """The first suggestion; empty if the prediction failed."""
        return next(iter(self.suggestions), "")

    @property
    def name(self) -> str:
        """`path`, and `leaf_index` if there is one."""
        return self.path if self.leaf_index is None else f"{self.path}, leaf {self.leaf_index}"

    @property
    def warnings(self) -> tuple[str, ...]:
        """A short text for each reason to distrust the suggestions, including `flags`."""
        conditions = {
            "unlike anything in training": self.unfamiliar,
            "incomplete": self.incomplete,
            "possibly another taxon": self.another_taxon,
        }
        return (*(text for text, is_met in conditions.items() if is_met), *self.flags)

    @property
    def leaf_count(self) -> int:
        """The number of `members` that were identified."""
        return sum(not member.error for member in self.members)

    def count_votes(self, taxon: str) -> int:
        """Return the number of `members` whose first suggestion is `taxon`."""
        return sum(member.best_taxon == taxon for member in self.members)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.error or '; '.join(self.warnings)}".removesuffix(": ")]
        lines += [f"  {probability:6.1%}  {name}" for name, probability in self.suggestions.items()]
        if self.taxon_set:
            lines.append(f"  {100 * (self.coverage or 0):g}% set: {', '.join(self.taxon_set)}")
        for order, probability in list(self.orders.items())[:1]:
            lines.append(f"  most probable order: {order}, {probability:.1%}")
        if len(self.members) > 1:
            agreeing_count = self.count_votes(self.best_taxon) if self.suggestions else 0
            lines.append(f"  {agreeing_count} of {self.leaf_count} leaves agree")
            lines += [
                f"    {member.name}: {member.error or member.best_taxon}"
                for member in self.members
                if member.error or member.best_taxon != self.best_taxon
            ]
        return "\n".join(lines)


def score_predictions(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Compare predictions with the labels of their input table.

    Parameters
    ----------
    predictions : sequence of Prediction

    Returns
    -------
    dict
        Empty without labels. `n_scored` counts the predictions whose label the model could suggest,
        `n_other_taxa` the other successful ones, and `n_failed` the rest. Of the scored ones:
        `accuracy` and `top5`, averaged over classes; the mean `confidence` of the first suggestion
        and the fraction `correct`; `coverage` and the mean `set_size`; and `n_seen_species`.

    Examples
    --------
    >>> shares = {"Fagaceae": 0.8, "Rosaceae": 0.2}
    >>> batch = [Prediction("a.jpg", shares, probabilities=shares, actual=name) for name in shares]
    >>> score_predictions(batch)["accuracy"]
    0.5
    """
    if not (labelled := [each for each in predictions if each.actual]):
        return {}
    scored = [each for each in labelled if each.actual in each.probabilities]
    failed_count = sum(bool(each.error) for each in labelled)
    score: dict[str, float] = {
        "n_scored": len(scored),
        "n_other_taxa": len(labelled) - len(scored) - failed_count,
        "n_failed": failed_count,
        "n_seen_species": sum(bool(each.seen_species) for each in scored),
    }
    if not scored:
        return score
    positions = np.array([list(each.probabilities).index(each.actual) for each in scored])
    hits = pd.DataFrame({"accuracy": positions == 0, "top5": positions < _TOP_COUNT})
    score |= hits.groupby(np.array([each.actual for each in scored])).mean().mean().to_dict()
    values = {"correct": positions == 0}
    values["confidence"] = np.array([max(each.probabilities.values()) for each in scored])
    if all(each.taxon_set for each in scored):
        values["coverage"] = np.array([each.actual in each.taxon_set for each in scored])
        values["set_size"] = np.array([len(each.taxon_set) for each in scored])
    return score | {name: float(array.mean()) for name, array in values.items()}


def summarize_predictions(predictions: Sequence[Prediction]) -> list[str]:
    """Describe a batch: its candidates, its distance from the training images, and its score.

    Parameters
    ----------
    predictions : sequence of Prediction

    Returns
    -------
    list of str
        Sentences; empty if none applies.
    """
    restrictions = dict.fromkeys(each.candidates for each in predictions if each.candidates)
    lines = [f"Only these candidates were considered: {', '.join(x)}." for x in restrictions]
    if any(each.shifted for each in predictions):
        lines.append(
            "This batch is far from the training images: the probabilities are likely to be "
            "too high, and the sets were widened."
        )
    if not (score := score_predictions(predictions)):
        return lines
    if score["n_scored"]:
        lines.append(
            f"Score on {score['n_scored']:,} labelled inputs, averaged over classes: first "
            f"suggestion right {score['accuracy']:.1%}, among the first five {score['top5']:.1%}. "
            f"Over inputs: right {score['correct']:.1%}, at a mean probability of "
            f"{score['confidence']:.1%}."
        )
    if "coverage" in score:
        lines.append(
            f"{score['coverage']:.1%} of their sets contain the label, with a mean size of "
            f"{score['set_size']:.1f}."
        )
    if count := score["n_seen_species"]:
        lines.append(
            f"Scored inputs of species in the training set: {count:,}. For those, the score is "
            "recognition of seen species, not accuracy on new ones."
        )
    if score["n_other_taxa"] or score["n_failed"]:
        lines.append(
            f"Not scored: {score['n_other_taxa']:,} of taxa that could not be suggested, and "
            f"{score['n_failed']:,} that failed."
        )
    return lines
