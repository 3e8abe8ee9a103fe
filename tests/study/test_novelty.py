import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from leafkit.models.novelty import compute_novelty
from leafkit.study.novelty import fit_novelty_model, select_other_taxa


def make_catalog(collection, family, species_count, image_count):
    rows = [
        (f"{collection}{family}{species}-{image}.png", f"{family}{species}", collection)
        for species in range(species_count)
        for image in range(image_count)
    ]
    catalog = pd.DataFrame(rows, columns=["path", "family", "collection"], dtype="string")
    return catalog.assign(lineage=catalog["family"])


def test_select_other_taxa_matches_collections_of_training_images():
    training = pd.concat([make_catalog("a", "Large", 2, 100), make_catalog("b", "Large", 1, 20)])
    parts = [make_catalog(name, name, 15, 4) for name in "abc"]
    rows = select_other_taxa(
        pd.concat([training, *parts], ignore_index=True), "family", 10, training
    )
    assert rows["collection"].value_counts().to_dict() == {"a": 30, "b": 3}
    assert rows["family"].value_counts().max() == 2
    assert select_other_taxa(make_catalog("a", "Small", 9, 4), "family", 10, training).empty
    assert select_other_taxa(training.iloc[:0], "family", 10, training).empty


def test_novelty_is_not_diluted_by_uninformative_logits():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    known, examples, new_known, new_other = rng.normal(size=(4, 200, 10))
    examples[:, 0] += 4
    new_other[:, 0] += 4
    folds = [groups % 4 == index for index in range(4)]
    logits = rng.normal(size=(200, 3))
    model, _ = fit_novelty_model(known, groups, folds, (examples, groups), logits)
    scores, is_other = (
        model.compute_scores(np.vstack([new_known, new_other])),
        np.arange(400) >= 200,
    )
    novelty = compute_novelty(rng.normal(size=(400, 3)), scores)
    assert roc_auc_score(is_other, novelty) > roc_auc_score(is_other, scores) - 0.015 > 0.95
