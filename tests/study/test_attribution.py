import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from PIL import Image

from leafkit import evaluate
from leafkit.data.synthetic import planted_trait
from leafkit.models.attribution import Attribution, make_grid_attribution
from leafkit.show.heatmaps import add_colour_bar, export_heatmaps, render_heatmap
from leafkit.study.atlas import find_top_patches, summarize_zones
from leafkit.study.attribution import Explainer, run_planted_trait_test, run_removal_test
from leafkit.study.codebook import CodebookUsage


@pytest.fixture(scope="module")
def explainer():
    options = {"min_images": 34, "resolution": 512, "n_atoms": 256, "n_batches": 100}
    return Explainer(evaluate("synthetic", repeats=1, **options))


def test_removal_test_passes_with_true_and_with_shuffled_labels(explainer):
    drops = run_removal_test(explainer, counts=[20]).set_index("removed")
    assert drops.loc["difference", "low"] > 0
    assert drops.loc["difference", "null_low"] > 0
    assert drops.loc["difference", "null_mean"] != drops.loc["difference", "mean"]


def test_top_patches_lie_on_planted_trait_and_in_its_zone(explainer):
    table = run_planted_trait_test(explainer)
    assert table["found"].mean() > 3 * table["area"].mean()
    zones, catalog = summarize_zones(find_top_patches(explainer)), explainer.result.images.catalog
    np.testing.assert_allclose(zones.groupby("taxon")[["share", "expected"]].sum(), 1)
    trait = planted_trait(catalog.loc[catalog["family"] == "Figmentaceae", "path"].iloc[0])
    trait_zone = zones.set_index(["taxon", "band", "level"]).loc[
        "Figmentaceae", trait.band, trait.level
    ]
    assert trait_zone["q"] < 0.05 and trait_zone["share"] > trait_zone["others"]


def test_codebook_usage_ranks_leaf_with_strongest_response_first(explainer):
    codebook = CodebookUsage(result := explainer.result)
    leaves = [result.images.load_leaf(row) for row in codebook.rows]
    peaks = [
        abs(codebook.encoder.compute_codes(codebook.encoder.extract_descriptors(x)[0]))[
            :, [7]
        ].max()
        for x in leaves
    ]
    assert codebook.find_top_patches(7)[0][1] == result.plan.labels[codebook.rows[np.argmax(peaks)]]


def test_explain_top_classes_matches_evaluation_scores(explainer):
    (row,) = explainer.select_best_rows(per_class=1).index[:1]
    result = explainer.result
    expected = result.scores[0][result.plan.splits[0].test.tolist().index(row)]
    top_classes = explainer.explain_top_classes(row, 3)
    ranking = np.argsort(-expected)[:3]
    assert [each.taxon for each, _ in top_classes] == [result.classes[i] for i in ranking]
    np.testing.assert_allclose([score for _, score in top_classes], expected[ranking], atol=1e-3)


def test_colour_bar_has_the_colours_of_the_map():
    white, values = np.full((4, 12), 255, np.uint8), np.array([[-0.25, 0.5, 1]])
    image = render_heatmap(white, make_grid_attribution(values, white.shape), smooth=False)
    (mesh,) = add_colour_bar(Figure()).axes[0].findobj(QuadMesh)
    np.testing.assert_allclose(mesh.to_rgba(values[0], bytes=True)[:, :3], image[2, 2::4], atol=3)


def test_compute_heatmap_sums_overlapping_patches():
    attribution = Attribution(
        np.array([[1.5, 1.5], [3.5, 2.5]]), 4, np.array([16.0, -32.0]), (6, 7)
    )
    expected = np.zeros((6, 7))
    expected[:4, :4] += 1
    expected[1:5, 2:6] -= 2
    np.testing.assert_allclose(attribution.compute_heatmap(smooth=False), expected)


def test_export_heatmaps_writes_every_leaf_at_full_size(tree, small, tmp_path):
    export_heatmaps(Explainer(evaluate(tree, repeats=1, **small)), tmp_path)
    table = pd.read_csv(tmp_path / "maps.csv")
    assert table["map"].nunique() == 36 and table["held_out"].sum() == 18
    assert {Image.open(tmp_path / name).size for name in table["map"]} == {(120, 160)}
