"""Other rules for selecting descriptors than that of Deng et al. (2013).

python benchmarks/differences_variants.py scenes    choose on two pairs, confirm on the other two
python benchmarks/differences_variants.py leaves    combine it with the method of Wilf et al. (2016)
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from common import DATA
from differences_scenes import make_protocol, print_table
from sklearn.decomposition import PCA

from leafkit import DifferenceModel, SparseCodingEncoder, evaluate, load_catalog
from leafkit.models.bag_of_words import DifferenceEncoder
from leafkit.models.method import get_method
from leafkit.study.comparison import compute_mean_interval
from leafkit.study.differences import (
    PUBLISHED_SCENE_PAIRS,
    Selection,
    choose_pairs,
    evaluate_codebooks,
    make_pair_methods,
)
from leafkit.study.evaluation import load_split_model

#: For each ranking, the weight of the position term; the label term has weight 1.
POSITION_WEIGHTS = {"tempered": 1 / 128, "8 dimensions": 1, "label evidence": 0}


class RankingEncoder(DifferenceEncoder):
    """Selects the half of each class's centres that `ranking` scores highest."""

    def __init__(self, ranking, random_state=0, n_jobs=None):
        super().__init__(1000, levels=1, random_state=random_state, n_jobs=n_jobs)
        self.ranking = ranking

    def select_descriptors(self, descriptors, labels):
        summaries = self.summarize_classes(descriptors, labels)
        centres = [summary["centres"] for summary in summaries]
        X, y = np.vstack(centres), np.repeat([0, 1], list(map(len, centres)))
        if self.ranking == "8 dimensions":
            X = PCA(8, random_state=0).fit_transform(X)
        model = DifferenceModel(max_iter=0 if self.ranking == "label evidence" else 100).fit(X, y)
        position, label = model.compute_evidence(X, y)
        scores = POSITION_WEIGHTS[self.ranking] * position + label
        masks = [
            scores[y == index][summary["assignments"]] >= np.median(scores[y == index])
            for index, summary in enumerate(summaries)
        ]
        self.selected_share_ = np.concatenate(masks).mean()
        return [summary["descriptors"][m] for summary, m in zip(summaries, masks, strict=True)]


class SelectedAtomsEncoder(SparseCodingEncoder):
    """The paper's encoder, with atoms learned from the descriptors that the model selects."""

    supervised = True

    def learn(self, samples, labels):
        selector = DifferenceEncoder(random_state=self.random_state, n_jobs=self.n_jobs)
        return super().learn(selector.select_descriptors(samples, labels), None)


def compare_rankings():
    typical, pairs = make_pair_methods()["typical"], list(PUBLISHED_SCENE_PAIRS)
    rankings = list(POSITION_WEIGHTS)
    for stage_pairs in (pairs[:2], pairs[2:]):
        methods = {"typical": typical}
        methods |= {name: replace(typical, encoder=RankingEncoder(name)) for name in rankings}
        tables = [evaluate_codebooks(make_protocol(pair), methods) for pair in stage_pairs]
        for pair, table in zip(stage_pairs, tables, strict=True):
            print_table(" / ".join(pair), table)
        rankings = [sum(table["gain"] for table in tables).drop("typical").idxmax()]


def compare_with_sparse_coding():
    catalog, paper = load_catalog(DATA / "leaves" / "catalog.csv"), get_method("paper")
    evaluate_leaves = partial(evaluate, min_images=50, resolution=320, repeats=3)
    methods = {"all": paper, "selected": replace(paper, encoder=SelectedAtomsEncoder())}
    print_table("Atoms from", evaluate_codebooks(partial(evaluate_leaves, catalog), methods))
    for pair in choose_pairs(catalog["family"]):
        evaluate_pair = partial(evaluate_leaves, catalog[catalog["family"].isin(pair)], repeats=1)
        result = evaluate_pair()
        selection = Selection(evaluate_pair(method=make_pair_methods()["discriminative"]))
        model, threshold, fractions = load_split_model(result), selection.encoder.threshold, []
        for prediction in result.predictions.sample(100, random_state=0).itertuples():
            leaf = result.images.load_leaf(prediction.row)
            attribution = model.compute_attribution(leaf, prediction.actual)
            u = selection.score_patches(leaf, prediction.actual, step=6)["u"].to_numpy()
            subsets = attribution.find_top_patches(20), attribution.values != 0
            fractions.append([np.mean(u[subset] > threshold) for subset in subsets])
        top, used = np.transpose(fractions)
        print(
            f"{' / '.join(pair)}: u > {threshold} in {top.mean():.0%} of the top 20 patches and "
            f"{used.mean():.0%} of all that the map uses: {compute_mean_interval(top - used)}"
        )


if __name__ == "__main__":
    {"scenes": compare_rankings, "leaves": compare_with_sparse_coding}[sys.argv[1]]()
