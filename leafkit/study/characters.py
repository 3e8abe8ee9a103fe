"""Measured characters by class, and statements that combine them with the atlas's evidence."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from leafkit._parallel import map_parallel
from leafkit.errors import ImageError
from leafkit.features.morphometrics import CHARACTER_NAMES
from leafkit.models.characters import measure_characters
from leafkit.study.enrichment import MAX_Q, assign_q_values, compare_classes, format_group_unit
from leafkit.study.evaluation import Result, format_percent
from leafkit.study.images import StoredLeaf

_BINARY_CHARACTERS = ("toothed", "palmate")
_TOOTH_CHARACTERS = ["tooth_count", "relative_tooth_height", "relative_tooth_spacing"]


def summarize_characters(result: Result) -> pd.DataFrame:
    """Test each measured character of each class against the other classes.

    No model is involved, so every image of `result` is used.

    Parameters
    ----------
    result : Result
        Supplies the images, their classes and their species.

    Returns
    -------
    DataFrame
        From `compare_classes`, two-sided. A `feature` is one of `CHARACTER_NAMES` with spaces for
        underscores; logarithms are converted back to ratios. Teeth are described only on toothed
        leaves, so that their absence is not reported as a small size.
    """
    plan = result.plan
    vectors = map_parallel(_measure_leaf, plan.images.leaves, jobs=result.jobs, label="measuring")
    values = pd.DataFrame(np.array(vectors, float), columns=CHARACTER_NAMES)
    values.loc[values["toothed"] == 0, _TOOTH_CHARACTERS] = np.nan
    logarithms = [name for name in CHARACTER_NAMES if name.startswith("log_")]
    values[logarithms] = np.exp(values[logarithms])
    values = values.rename(columns=lambda name: name.removeprefix("log_").replace("_", " "))
    values = values.assign(repeat=0, actual=plan.labels, group=plan.groups)
    means = values.groupby(["repeat", "actual", "group"]).mean()
    table = compare_classes(dict.fromkeys(result.classes, means), two_sided=True)
    maxima = np.where(table["feature"].isin(_BINARY_CHARACTERS), 1, np.inf)
    return table.assign(low=table["low"].clip(lower=0), high=np.minimum(table["high"], maxima))


def combine_evidence(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables of tests, and recompute their q-values over all of them together.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        From `summarize_zones`, `summarize_structures` or `summarize_characters`, by any name.

    Returns
    -------
    DataFrame
        The tables' rows, with their name as `kind`.
    """
    rows = pd.concat(tables, names=["kind"]).reset_index("kind").reset_index(drop=True)
    return assign_q_values(rows)


def list_statements(evidence: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Put each diagnostic comparison into words, and name each class that has none.

    Parameters
    ----------
    evidence : DataFrame
        From `combine_evidence`, or one of the tables that it takes.
    result : Result
        Supplies the name of the unit, such as "species".

    Returns
    -------
    DataFrame
        `taxon`, `statement`, `feature`, `effect`, `supporting`, `groups`, `p` and `q`. Within a
        class, the smallest q-values come first, then the largest effects.
    """
    units, rows = format_group_unit(result), []
    for taxon, table in evidence.groupby("taxon"):
        table = table.assign(weakness=-table["effect"].abs()).sort_values(["q", "weakness"])
        diagnostic = table[table["q"] < MAX_Q].to_dict("records")
        for row in diagnostic:
            support = f"{row['supporting']} of {row['groups']} {units}, q = {row['q']:.2g}"
            rows.append(row | {"statement": f"{taxon}: {_format_finding(row)}, {support}"})
        if not diagnostic:
            group_count = table["groups"].max()
            text = f"{taxon}: nothing diagnostic in {group_count} {units}"
            rows.append({"taxon": taxon, "statement": text, "groups": group_count})
    columns = ["taxon", "statement", "feature", "effect", "supporting", "groups", "p", "q"]
    return pd.DataFrame(rows, columns=columns)


def format_explained_accuracy(characters: Result, reference: Result) -> str:
    """State how much of a method's accuracy above chance the named characters reach.

    Parameters
    ----------
    characters : Result
        Of the method `characters`.
    reference : Result
        Of another method, on the same catalogue and seed.

    Returns
    -------
    str
    """
    named, other = (
        f"{format_percent(each.accuracy, each.accuracy_sd)} (chance {each.chance:.1%})"
        for each in (characters, reference)
    )
    text = f"The named characters score {named}, and method {reference.method.name} {other}."
    if reference.splits["accuracy"].min() <= reference.chance:
        return f"{text} That method is not above chance in every split, so no ratio is given."
    ratio = max(characters.accuracy - characters.chance, 0) / (
        reference.accuracy - reference.chance
    )
    return f"{text} They reach {ratio:.0%} of its accuracy above chance."


def _measure_leaf(leaf: StoredLeaf) -> np.ndarray:
    try:
        return measure_characters(leaf.load())
    except ImageError:
        return np.full(len(CHARACTER_NAMES), np.nan)


def _format_finding(row: dict) -> str:
    """Format the feature and the effect size of one row of evidence."""
    if pd.notna(share := row.get("share")):
        ratio = f"{row['ratio']:.1f}x " if row["others"] else ""
        return f"heat on {row['feature']}, {ratio}({share:.0%} against {row['others']:.0%})"
    template = (
        "{:.0%} against {:.0%}" if row["feature"] in _BINARY_CHARACTERS else "{:.3g} against {:.3g}"
    )
    return f"{row['feature']} {template.format(row['mean'], row['others'])}"
