"""A few leaves of an experiment, on which a notebook computes a method step by step."""

import numpy as np
import pandas as pd

from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.splitting import SplitPlan


def load_examples(
    plan: SplitPlan, class_count: int = 3, image_count: int = 8
) -> tuple[pd.DataFrame, list[Leaf]]:
    """Load a few training and test images of the largest classes of a plan's first split.

    Parameters
    ----------
    plan : SplitPlan
    class_count : int
        Maximum number of classes.
    image_count : int
        Maximum number of images of a class on each side of the split.

    Returns
    -------
    table : DataFrame
        Their catalogue rows, indexed from 0 in the order of the split, with the further columns
        `split` ("train", then "test"), `taxon` (the class) and `group` (as in `plan.groups`).
        `evaluate` reads it as a catalogue with fixed training and test lists.
    leaves : list of Leaf
        One for each row of `table`.
    """
    names, counts = np.unique_counts(plan.labels)
    classes = names[np.argsort(-counts, kind="stable")[:class_count]]
    catalog = plan.images.catalog.assign(taxon=plan.labels, group=plan.groups)
    split = plan.splits[0]._asdict()
    table = pd.concat(catalog.iloc[rows].assign(split=side) for side, rows in split.items())
    table = table[table["taxon"].isin(classes)].groupby(["split", "taxon"]).head(image_count)
    return table.reset_index(drop=True), [plan.images.load_leaf(row) for row in table.index]
