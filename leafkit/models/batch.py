"""Conversion of a batch's scores to predictions: probabilities, sets, orders, flags and pools."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from leafkit.models.calibration import FALSE_ALARM_RATE, compute_quantile_ranks
from leafkit.models.conformal import select_set
from leafkit.models.metadata import ModelMetadata
from leafkit.models.prediction import Prediction
from leafkit.models.probabilities import compute_probabilities
from leafkit.models.queries import Query
from leafkit.models.reliability import LeafScores, Reliability
from leafkit.models.shift import adjust_coverage
from leafkit.preprocessing.quality_flags import QualityFlag

_DEFAULT_TOP = 5


class ScoredLeaf(NamedTuple):
    """A leaf's `query`, its `prediction` without suggestions, and its `scores` unless it failed."""

    query: Query
    prediction: Prediction
    scores: LeafScores | None


@dataclass(frozen=True)
class Batch:
    """The scored leaves of one call of `Identifier.identify`.

    Attributes
    ----------
    leaves : list of ScoredLeaf
    classes : list of str
    class_indices : int ndarray of shape (n_candidates,)
    metadata, reliability
        Of the `Identifier`.
    top, coverage
        As in `Identifier.identify`.
    """

    leaves: list[ScoredLeaf]
    classes: list[str]
    class_indices: np.ndarray
    metadata: ModelMetadata
    reliability: Reliability | None
    top: int | None
    coverage: float

    def predict_leaves(self) -> list[Prediction]:
        """Return a prediction for each leaf."""
        return list(map(self._predict_leaf, self.leaves))

    def predict_pools(self, by: str) -> list[Prediction]:
        """Return a prediction for each specimen or directory, in order of first occurrence."""
        pools = defaultdict(list)
        for leaf in self.leaves:
            pools[leaf.query.get_pool_name(by)].append(leaf)
        return [self._predict_pool(name, leaves) for name, leaves in pools.items()]

    @cached_property
    def _held_out_coverage(self) -> float:
        scores = [leaf.scores for leaf in self.leaves if leaf.scores]
        ranks = [self._compute_rank(each, "similarity") for each in scores]
        return adjust_coverage(self.coverage, np.array(ranks))

    @cached_property
    def _calibrate_pool(self) -> Callable[[int, int], tuple[float, float]]:
        assert self.reliability
        calibrate, coverage = self.reliability.calibration.calibrate_pool, self._held_out_coverage
        return cache(partial(calibrate, class_indices=self.class_indices, coverage=coverage))

    def _compute_rank(self, scores: LeafScores, name: str) -> float:
        """Return the quantile of one leaf's score `name` among held-out leaves of its kind."""
        assert self.reliability
        held_out, values = getattr(self.reliability.calibration, name), getattr(scores, name)
        return float(compute_quantile_ranks(held_out, values, scores.is_fragment)[0])

    def _predict_leaf(self, leaf: ScoredLeaf) -> Prediction:
        _, prediction, scores = leaf
        if scores is None:
            return prediction
        if scores.is_fragment[0]:
            is_dissimilar = self._compute_rank(scores, "similarity") < FALSE_ALARM_RATE
        else:
            is_dissimilar = bool(scores.similarity[0] < self.metadata.similarity_threshold)
        if self.reliability:
            is_novel = self._compute_rank(scores, "novelty") > 1 - FALSE_ALARM_RATE
            prediction = replace(prediction, another_taxon=is_novel)
        is_unfamiliar = is_dissimilar or QualityFlag.NO_LEAF in prediction.flags
        return self._add_suggestions(replace(prediction, unfamiliar=is_unfamiliar), [scores])

    def _predict_pool(self, name: str, leaves: list[ScoredLeaf]) -> Prediction:
        members = tuple(map(self._predict_leaf, leaves))
        labels = {member.actual for member in members} - {""}
        pool = Prediction(name, {}, members=members, actual=min(labels) if len(labels) == 1 else "")
        pairs = [(leaf.scores, x) for leaf, x in zip(leaves, members, strict=True) if leaf.scores]
        if not pairs:
            return replace(pool, error="; ".join(dict.fromkeys(x.error for x in members)))
        # An image without a leaf, such as a label, must not dilute the others.
        pairs = [(scores, x) for scores, x in pairs if QualityFlag.NO_LEAF not in x.flags] or pairs
        scores, pooled = zip(*pairs, strict=True)
        seen = [member.seen_species for member in pooled if member.seen_species is not None]
        pool = replace(
            pool,
            flags=tuple(dict.fromkeys(flag for member in pooled for flag in member.flags)),
            seen_species=any(seen) if seen else None,
            unfamiliar=bool(_find_majority([member.unfamiliar for member in pooled])),
            incomplete=_find_majority([member.incomplete for member in pooled]),
            another_taxon=_find_majority([member.another_taxon for member in pooled]),
        )
        return self._add_suggestions(pool, scores)

    def _add_suggestions(self, prediction: Prediction, scores: Sequence[LeafScores]) -> Prediction:
        """Fill in the probabilities, the set and the orders from the mean logits of `scores`."""
        logits = np.mean([each.logits[0, self.class_indices] for each in scores], axis=0)
        ranking = np.argsort(-logits, kind="stable")
        taxa = [self.classes[index] for index in self.class_indices[ranking]]
        values = compute_probabilities(logits[ranking], 1)
        if self.reliability:
            count = sum(int(each.is_fragment[0]) for each in scores)
            temperature, threshold = self._calibrate_pool(len(scores) - count, count)
            values = compute_probabilities(logits[ranking], temperature)
            prediction = replace(
                prediction,
                taxon_set=tuple(taxa[: select_set(values, threshold).sum()]),
                coverage=self.coverage,
                shifted=self._held_out_coverage > self.coverage,
            )
        probabilities = dict(zip(taxa, values.tolist(), strict=True))
        taxon_orders, orders = self.metadata.orders or {}, defaultdict[str, float](float)
        for taxon in filter(taxon_orders.get, taxa):
            orders[taxon_orders[taxon]] += probabilities[taxon]
        top = self.top or max(_DEFAULT_TOP, len(prediction.taxon_set))
        return replace(
            prediction,
            suggestions={taxon: probabilities[taxon] for taxon in taxa[:top]},
            probabilities=probabilities,
            orders=dict(sorted(orders.items(), key=lambda item: -item[1])),
            taxon_orders=taxon_orders,
        )


def _find_majority(values: list[bool | None]) -> bool | None:
    """Return whether more than half of `values` are true; None if they are None."""
    return None if None in values else 2 * values.count(True) > len(values)
