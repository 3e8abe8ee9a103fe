"""The subset rules, against the lists of Wilf et al. (2016) and small catalogues."""

import pandas as pd
import pytest

from leafkit.data.catalog import load_catalog
from leafkit.errors import InputError, UnsupportedError
from leafkit.study import subsets


def make_catalog(columns, sizes):
    rows = [names.split() for names, size in sizes.items() for _ in range(size)]
    return pd.DataFrame(rows, columns=columns.split())


def join_names(rows, rank):
    return " ".join(sorted(set(rows[rank])))


@pytest.fixture(scope="module")
def paper(real_data):
    return load_catalog(
        real_data / "names" / "wilf2016.csv", synonyms={"Penaeaeceae": "Penaeaceae"}
    )


@pytest.mark.parametrize(
    ("rank", "min_images", "classes", "images"),
    [
        ("family", 100, 19, 5314),
        ("family", 50, 29, 6029),
        ("order", 100, 14, 6972),
        ("order", 50, 19, 7255),
    ],
)
def test_well_sampled_equals_published_classes(real_data, paper, rank, min_images, classes, images):
    published = pd.read_csv(real_data / "names" / "wilf2016.csv")[f"{rank}_{min_images}"].dropna()
    selected = subsets.well_sampled(paper, rank, min_images)[rank]
    assert (selected.nunique(), len(selected)) == (classes, images)
    assert selected.to_dict() == published.to_dict()


def test_subset_rules_equal_published_lists(paper):
    assert join_names(subsets.orders_with_families(paper), "order") == (
        "Ericales Fagales Gentianales Lamiales Malpighiales Myrtales Rosales Sapindales"
    )
    assert join_names(subsets.families_with_genera(paper), "family") == (
        "Combretaceae Ericaceae Lauraceae Myrtaceae Phyllanthaceae Salicaceae"
    )
    shared = subsets.orders_in_collections(paper)
    assert join_names(shared, "order") == "Laurales Magnoliales Malpighiales Malvales Myrtales"
    assert join_names(shared, "collection") == "Klucking Wolfe"
    assert join_names(subsets.well_sampled(paper, "order", 400), "order") == (
        "Fabales Gentianales Malpighiales Myrtales Sapindales"
    )


def test_families_with_genera_ignores_small_genera():
    sizes = {
        "A a": 3,
        "A b": 2,
        "A c": 1,
        "B d": 2,
        "B e": 3,
        "C f": 9,
        "D g": 2,
        "D h": 2,
        "D i": 1,
    }
    catalog = make_catalog("family genus", sizes)
    assert join_names(subsets.families_with_genera(catalog, 2, 5), "genus") == "a b d e"
    with pytest.raises(UnsupportedError, match="at least 3 images, totalling 5; none does"):
        subsets.families_with_genera(catalog, 3, 5)


def test_orders_in_collections_chooses_pair_with_most_orders():
    sizes = {"A x": 9, "A y": 2, "A z": 9, "B x": 2, "B y": 2, "B z": 1, "C z": 9}
    catalog = make_catalog("order collection", sizes)
    selected = subsets.orders_in_collections(catalog, 2)
    assert (join_names(selected, "order"), join_names(selected, "collection"), len(selected)) == (
        "A B",
        "x y",
        15,
    )
    with pytest.raises(UnsupportedError, match="x and z share 1"):
        subsets.orders_in_collections(catalog, 2, ("x", "z"))
    with pytest.raises(InputError, match="the collections are x, y, z"):
        subsets.orders_in_collections(catalog, 2, ("x", "w"))
    with pytest.raises(UnsupportedError, match="every image is from x"):
        subsets.orders_in_collections(catalog.assign(collection="x"))


def test_subset_errors_name_missing_data():
    catalog = make_catalog("family", {"A": 3, "B": 1}).assign(order=None)
    with pytest.raises(UnsupportedError, match=r"two families .* A \(3\), B \(1\)"):
        subsets.well_sampled(catalog, "family", 2)
    with pytest.raises(UnsupportedError, match="each image's order"):
        subsets.orders_with_families(catalog)
    with pytest.raises(InputError, match="rank must be"):
        subsets.well_sampled(catalog, "tribe")
