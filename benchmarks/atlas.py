"""Measure the atlas's false discoveries on permuted families, and its recall of planted zones.

Usage: python benchmarks/atlas.py planted [HERBARIUM_SEED] | permuted
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import DATA

from leafkit import SparseCodingEncoder, evaluate, load_catalog
from leafkit.data.synthetic import make_synthetic_catalog, planted_trait
from leafkit.models.characters import measure_blade
from leafkit.models.method import get_method
from leafkit.study import atlas
from leafkit.study.attribution import Explainer, run_removal_test
from leafkit.study.characters import combine_evidence, list_statements, summarize_characters
from leafkit.study.enrichment import MAX_Q, permute_labels
from leafkit.study.images import ImageSettings, open_images

RUN_COUNT, LEAVES_PER_SPECIES, MIN_REAL_SPECIES, MIN_PLANTED_SPECIES = 20, 2, 7, 10
SETTINGS = {"repeats": 3, "jobs": 1, "segmenter": "classical"}
CODEBOOK = {"n_atoms": 256, "n_batches": 100}


def memoize_by_pixels(function):
    """Return a version of `function(leaf)` that computes each leaf once."""
    values = {}

    def get_value(leaf):
        if (key := leaf.grey.tobytes()) not in values:
            values[key] = function(leaf)
        return values[key]

    return get_value


def make_fixed_method(leaves):
    """Return the method `paper` with one codebook, learned from `leaves` without their labels."""
    fitted = SparseCodingEncoder(**CODEBOOK, n_jobs=1).fit(leaves)

    class FixedEncoder(SparseCodingEncoder):
        learns = False
        pool_codes = staticmethod(memoize_by_pixels(fitted.pool_codes))

    return replace(get_method("paper"), encoder=FixedEncoder(**CODEBOOK))


def compare_own_maps(patches):
    """Test zones with the invalid null that permutes each leaf's map for its own family."""
    own = atlas.select_own_patches(patches).assign(repeat=0)
    copies = [own.assign(taxon=taxon) for taxon in own["actual"].unique()]
    return atlas.summarize_zones(pd.concat(copies, ignore_index=True))


def run_analysis(catalog, method):
    """Train on `catalog`; return the result and each table of tests."""
    result = evaluate(catalog, method=method, resolution=224, **SETTINGS)
    patches = atlas.label_patches(atlas.find_top_patches(Explainer(result)), result)
    tables = {
        "zones": atlas.summarize_zones(patches),
        "structures": atlas.summarize_structures(patches),
        "characters": summarize_characters(result),
    }
    others = {"statements": combine_evidence(tables), "own maps": compare_own_maps(patches)}
    return result, tables | others


def measure_permuted_runs():
    """Count the runs with any discovery when families are permuted before training."""
    catalog = load_catalog(DATA / "leaves" / "catalog.csv")
    catalog = catalog[catalog.groupby("family")["lineage"].transform("nunique") >= MIN_REAL_SPECIES]
    catalog = catalog.sample(frac=1, random_state=0).groupby("lineage").head(LEAVES_PER_SPECIES)
    images = open_images(catalog, ImageSettings(224, segmenter="classical"), jobs=1)
    method, counts = make_fixed_method([leaf.load() for leaf in images.leaves]), []
    with patch.object(atlas, "measure_blade", memoize_by_pixels(measure_blade)):
        result, tables = run_analysis(catalog, method)
        print(result, f"\n{catalog['lineage'].nunique()} species")
        print({name: f"{(x['q'] < MAX_Q).sum()} of {x['q'].count()}" for name, x in tables.items()})
        print(*list_statements(tables["statements"], result)["statement"], sep="\n")
        for seed in range(RUN_COUNT):
            rng = np.random.default_rng(seed)
            labels = permute_labels(*catalog[["family", "lineage"]].to_numpy().T, rng)
            result, tables = run_analysis(catalog.assign(family=labels, label=labels), method)
            counts.append({name: int((x["q"] < MAX_Q).sum()) for name, x in tables.items()})
            print(seed, f"accuracy {result.accuracy:.1%}", counts[-1], flush=True)
    print(f"Runs of {RUN_COUNT} with any q < {MAX_Q}:\n{(pd.DataFrame(counts) > 0).sum()}")


def measure_planted_zones(seed=0):
    """Count the synthetic families whose planted zone is diagnostic."""
    result = evaluate(make_synthetic_catalog(seed=seed), resolution=512, **CODEBOOK, **SETTINGS)
    explainer, families = Explainer(result), result.images.catalog.groupby("family")
    paths = families["path"].first()[families["lineage"].nunique() >= MIN_PLANTED_SPECIES]
    planted = [(name, planted_trait(x).band, planted_trait(x).level) for name, x in paths.items()]
    zones = atlas.summarize_zones(atlas.find_top_patches(explainer))
    rows = zones.set_index(["taxon", "band", "level"]).loc[planted]
    found_count = (rows["q"] < MAX_Q).sum()
    print(result, rows[["share", "others", "supporting", "groups", "q"]].round(3), sep="\n")
    print(f"Planted zone found in {found_count} of {len(rows)} families")
    print(f"Diagnostic zones in all families: {(zones['q'] < MAX_Q).sum()} of {len(zones)}")
    print(run_removal_test(explainer, counts=[10]).round(3).to_string())


if __name__ == "__main__":
    {"planted": measure_planted_zones, "permuted": measure_permuted_runs}[sys.argv[1]](
        *map(int, sys.argv[2:])
    )
