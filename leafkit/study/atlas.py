"""The atlas: where each class's hottest patches lie, what they lie on, and which ones recur.

A leaf's map for its own class depends on its label, and all leaves of a class share one weight
vector, so such maps differ between classes even if the labels are random. The atlas therefore
draws every class's map on every test leaf. Given a split's model, those maps do not depend on the
test labels, and permuting the labels among the test species is a valid null.
"""

from functools import partial
from itertools import product

import cv2
import numpy as np
import pandas as pd
lazy from sklearn.cluster import AgglomerativeClustering
lazy from sklearn.preprocessing import normalize

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import map_parallel
from leafkit.errors import ImageError, UnsupportedError
from leafkit.features.morphometrics import Structure, label_structures
from leafkit.features.sift import PATCH_SIZE, dense_sift
from leafkit.features.sparse_coding import extract_patches
from leafkit.models.characters import measure_blade
from leafkit.preprocessing.geometry import compute_distance_transform
from leafkit.preprocessing.loading import get_leaf_mask
from leafkit.study.attribution import Explainer, find_touching_patches
from leafkit.study.enrichment import compare_classes, format_group_unit
from leafkit.study.evaluation import Result
from leafkit.study.images import ImageSet, StoredLeaf, compute_leaves_key

#: The (band, level) of each zone of an upright leaf. Levels are thirds of its length.
ZONES = list(product(("margin", "interior"), ("base", "middle", "apex")))
#: The side of a crop, as a multiple of its patch's side.
CROP_SCALE = 3
_MARGIN_WIDTH = 0.06  # as a fraction of the leaf's length
_MAX_LEAVES_PER_GROUP = 4  # in one split
_NAMED_STRUCTURES = [x.value for x in Structure if x not in ("unresolved", "background")]
_CORNER_SCALE = 3  # `label_structures` reaches a patch's corners if its size is this multiple
_MAX_MOTIF_DISTANCE = 0.2  # mean cosine distance between the SIFT descriptors of merged clusters


def find_top_patches(
    explainer: Explainer, per_class: int = 25, count: int = 10, split_count: int = 3
) -> pd.DataFrame:
    """Find the hottest patches of every class's map on random test leaves of every class.

    Parameters
    ----------
    explainer : Explainer
    per_class : int
        The maximum number of species of each class in one split. Each gives up to four leaves.
    count : int
        The maximum number of patches of one map.
    split_count : int
        The maximum number of splits.

    Returns
    -------
    DataFrame
        One row for each patch: the split (`repeat`); the leaf's `row`, class (`actual`) and `group`
        (its species, as a number); the map's class (`taxon`); the patch's `x`, `y`, `size`, `value`
        and `zone` (an index into `ZONES`); and `area_0` to `area_5`, each zone's fraction of all
        the patches that touch that leaf.
    """
    plan, tables = explainer.result.plan, []
    for repeat, split in enumerate(plan.splits[:split_count]):
        rng = np.random.default_rng([plan.settings.seed, repeat])
        rows = rng.permutation(split.test)
        leaves = pd.DataFrame({"actual": plan.labels[rows], "group": plan.groups[rows]}, rows)
        # Groups are drawn uniformly, so that their leaf counts do not depend on their class's size.
        groups = leaves.drop_duplicates().sample(frac=1, random_state=rng)
        leaves = leaves[leaves["group"].isin(groups.groupby("actual").head(per_class)["group"])]
        rows = leaves.groupby(["actual", "group"]).head(_MAX_LEAVES_PER_GROUP).index.tolist()
        tables.append(
            explainer.measure_rows(_measure_patches, rows, "finding patches", repeat, count=count)
        )
    return pd.concat(tables, ignore_index=True)


def crop_top_patches(
    patches: pd.DataFrame, images: ImageSet, count: int = 10
) -> dict[str, list[np.ndarray]]:
    """Crop the strongest patches on each class's own leaves, at most one from each leaf.

    Parameters
    ----------
    patches : DataFrame
        From `find_top_patches`.
    images : ImageSet
        The images to which `patches["row"]` refers.
    count : int
        The maximum number of crops of each class.

    Returns
    -------
    dict of str to list of ndarray of uint8
        Each class's square crops, strongest first, `CROP_SCALE` times as wide as a patch.
    """
    strongest = select_own_patches(patches).drop_duplicates("row").groupby("taxon").head(count)
    return {taxon: crop_patches(table, images) for taxon, table in strongest.groupby("taxon")}


def select_own_patches(patches: pd.DataFrame) -> pd.DataFrame:
    """Select each leaf's patches for its own class, from the first split that maps the leaf.

    Parameters
    ----------
    patches : DataFrame
        From `find_top_patches`.

    Returns
    -------
    DataFrame
        In descending order of `value`.
    """
    own = patches[patches["taxon"] == patches["actual"]]
    own = own[own["repeat"] == own.groupby("row")["repeat"].transform("min")]
    return own.sort_values("value", ascending=False, kind="stable")


def crop_patches(patches: pd.DataFrame, images: ImageSet) -> list[np.ndarray]:
    """Crop each patch with its surroundings.

    Parameters
    ----------
    patches : DataFrame
        With the columns `row`, `x`, `y` and `size`.
    images : ImageSet

    Returns
    -------
    list of ndarray of uint8
        Squares that are `CROP_SCALE` times as wide as the patch.
    """
    return [
        extract_patches(images.load_leaf(row).grey, np.array([[x, y]]), round(CROP_SCALE * size))[0]
        for row, x, y, size in patches[["row", "x", "y", "size"]].itertuples(index=False)
    ]


def summarize_zones(patches: pd.DataFrame) -> pd.DataFrame:
    """Test whether a class's hottest patches favour a zone more on its leaves than on others.

    Parameters
    ----------
    patches : DataFrame
        From `find_top_patches`.

    Returns
    -------
    DataFrame
        One row for each `taxon` and zone (`band`, `level`), with the columns of `compare_classes`.
        Its `mean` is named `share`: the zone's share of the summed `value` of a map's hottest
        patches. `ratio` is `share / others`, `leaves` the class's number of leaves, and `expected`
        the zone's share of their area. Only `q` tells whether a zone is diagnostic: every map
        favours some zones beyond their area.
    """
    names = [f"{band}, {level}" for band, level in ZONES]
    table = _compare_shares(patches, patches["zone"].map(dict(enumerate(names))), names)
    leaves = select_own_patches(patches).drop_duplicates("row")
    areas = leaves.groupby(["taxon", "group"])[[f"area_{i}" for i in range(len(ZONES))]].mean()
    areas = areas.groupby("taxon").mean().reindex(table["taxon"].unique())
    table[["band", "level"]] = ZONES * len(areas)
    return table.assign(expected=areas.to_numpy().ravel())


def label_patches(patches: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Name the structure that each patch lies on.

    Parameters
    ----------
    patches : DataFrame
        From `find_top_patches`.
    result : Result
        The evaluation to which `patches["row"]` refers.

    Returns
    -------
    DataFrame
        `patches` with the column `structure`, a value of `Structure`.
    """
    code_key = compute_key(_label_leaf)

    def label_table(table: pd.DataFrame) -> pd.Series:
        leaf = result.images.leaves[table["row"].iloc[0]]
        arguments = table[["x", "y"]].to_numpy(), float(table["size"].iloc[0])
        key = compute_key(code_key, compute_leaves_key([leaf]), arguments)
        labels = get_or_compute(key, partial(_label_leaf, leaf, *arguments))["labels"]
        return pd.Series(labels, table.index)

    tables = [table for _, table in patches.groupby("row")]
    labels = map_parallel(label_table, tables, jobs=result.jobs, label="naming patches")
    return patches.assign(structure=pd.concat(labels))


def summarize_structures(patches: pd.DataFrame) -> pd.DataFrame:
    """Test whether a class's hottest patches favour a structure more on its leaves than on others.

    Parameters
    ----------
    patches : DataFrame
        From `label_patches`.

    Returns
    -------
    DataFrame
        One row for each `taxon` and structure (`feature`), as from `summarize_zones`. Unresolved
        and background patches count in the total, but have no row.
    """
    return _compare_shares(patches, patches["structure"], _NAMED_STRUCTURES)


def find_motifs(patches: pd.DataFrame, images: ImageSet, count: int = 2) -> pd.DataFrame:
    """Cluster each class's hottest patches by appearance, and keep the most widely shared clusters.

    The clusters are descriptive: no test says that other classes lack them.

    Parameters
    ----------
    patches : DataFrame
        From `label_patches`.
    images : ImageSet
    count : int
        The maximum number of motifs of each class. A motif needs at least two species.

    Returns
    -------
    DataFrame
        One row of `patches` for each motif and species that has it: the species' most typical
        patch, typical species first. Further columns: `motif` (numbered from 1 in each class),
        `motif_structure` (the commonest among its patches), and its species count `supporting`
        out of the class's `groups`.

    Raises
    ------
    UnsupportedError
        If no class has a motif.
    """
    motifs = []
    for _, table in select_own_patches(patches).groupby("taxon"):
        table, group_count = table.sort_values("row"), table["group"].nunique()
        if group_count < 2:
            continue
        descriptors = _describe_patches(table, images)
        # For unit vectors, squared distance is twice the cosine distance; zero vectors are valid.
        clustering = AgglomerativeClustering(
            None,
            metric="sqeuclidean",
            linkage="average",
            distance_threshold=2 * _MAX_MOTIF_DISTANCE,
        )
        clusters = clustering.fit_predict(descriptors)
        sizes = table.groupby(clusters)["group"].nunique()
        for number, (cluster, size) in enumerate(sizes[sizes > 1].nlargest(count).items(), 1):
            members, vectors = table[clusters == cluster], descriptors[clusters == cluster]
            members = members.iloc[np.argsort(-vectors @ vectors.mean(axis=0), kind="stable")]
            columns = {"motif": number, "motif_structure": members["structure"].mode()[0]}
            columns |= {"supporting": size, "groups": group_count}
            motifs.append(members.drop_duplicates("group").assign(**columns))
    if not motifs:
        raise UnsupportedError("no hot patch resembles one of another species of its class")
    return pd.concat(motifs, ignore_index=True)


def crop_motifs(
    motifs: pd.DataFrame, result: Result, count: int = 8
) -> dict[str, list[np.ndarray]]:
    """Crop the most typical patches of each motif, each from another species.

    Parameters
    ----------
    motifs : DataFrame
        From `find_motifs`.
    result : Result
    count : int
        The maximum number of crops of each motif.

    Returns
    -------
    dict of str to list of ndarray of uint8
        By a caption with the motif's class, number, structure (if resolved) and species
        count.
    """
    crops, units = {}, format_group_unit(result)
    for _, table in motifs.groupby(["taxon", "motif"]):
        caption = "{taxon} {motif}\n{motif_structure}\n{supporting} of {groups} {units}"
        caption = caption.format(**table.iloc[0], units=units)
        caption = caption.replace(f"\n{Structure.UNRESOLVED}\n", "\n")
        crops[caption] = crop_patches(table.head(count), result.images)
    return crops


def _compare_shares(patches: pd.DataFrame, categories: pd.Series, names: list[str]) -> pd.DataFrame:
    """Call `compare_classes` on each group's share of the heat in each of the named categories."""
    heat = pd.DataFrame({name: patches["value"] * (categories == name) for name in names})
    keys = [patches[name] for name in ("taxon", "repeat", "actual", "group", "row")]
    shares = heat.groupby(keys).sum().div(patches["value"].groupby(keys).sum(), axis=0)
    shares = shares.groupby(["taxon", "repeat", "actual", "group"]).mean()
    table = compare_classes(dict(iter(shares.groupby("taxon")))).rename(columns={"mean": "share"})
    table[["low", "high"]] = table[["low", "high"]].clip(0, 1)
    leaf_counts = select_own_patches(patches).groupby("taxon")["row"].nunique()
    return table.assign(
        ratio=table["share"] / table["others"], leaves=table["taxon"].map(leaf_counts)
    )


def _measure_patches(explainer: Explainer, row: int, repeat: int, count: int) -> Arrays:
    """Compute the columns of `find_top_patches` for one leaf."""
    model, leaf = explainer.load_split_model(repeat), explainer.result.images.load_leaf(row)
    maps, mask = model.compute_all_attributions(leaf), get_leaf_mask(leaf)
    tops, first = [each.find_top_patches(count) for each in maps], maps[0]
    top, zones = np.concatenate(tops), _assign_zones(mask, first.centers)
    areas = np.bincount(zones, find_touching_patches(first, mask), len(ZONES))
    x, y = first.centers[top].T
    columns = {"taxon": np.repeat(model.classes, list(map(len, tops))), "x": x, "y": y}
    values = [each.values[indices] for each, indices in zip(maps, tops, strict=True)]
    columns |= {"value": np.concatenate(values), "zone": zones[top]}
    fractions = {f"area_{zone}": area / areas.sum() for zone, area in enumerate(areas)}
    constants = {"size": first.size, **fractions}
    return columns | {name: np.full(len(top), value) for name, value in constants.items()}


def _assign_zones(mask: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the index in `ZONES` of each point (x, y). A point outside `mask` is in the margin."""
    top, bottom = np.flatnonzero(mask.any(axis=1))[[0, -1]]
    length, (x, y) = bottom - top + 1, centers.astype(int).T
    distances = compute_distance_transform(np.pad(mask, 1).astype(np.uint8))[y + 1, x + 1]
    return 3 * (distances > _MARGIN_WIDTH * length) + np.clip(3 * (bottom - y) // length, 0, 2)


def _label_leaf(leaf: StoredLeaf, centers: np.ndarray, size: float) -> Arrays:
    """Label one leaf's patches. One centred outside the blade gets the margin that it covers."""
    try:
        measurements = measure_blade(leaf.load())
    except ImageError:
        return {"labels": np.full(len(centers), Structure.UNRESOLVED.value)}
    near, far = (label_structures(measurements, centers, size * x) for x in (1, _CORNER_SCALE))
    return {"labels": np.where(np.array(near, str) == "background", far, near)}


def _describe_patches(patches: pd.DataFrame, images: ImageSet) -> np.ndarray:
    """Return the unit SIFT descriptors (n_patches, 128) of `patches`, which are sorted by `row`."""
    descriptors: list[np.ndarray] = []
    for row, table in patches.groupby("row"):
        centers, side = table[["x", "y"]].to_numpy(), round(table["size"].iloc[0])
        for crop in extract_patches(images.load_leaf(row).grey, centers, side):
            crop = cv2.resize(crop, (PATCH_SIZE,) * 2, interpolation=cv2.INTER_AREA)
            descriptors.extend(dense_sift(crop).descriptors)
    return normalize(descriptors)
