"""The synthetic flora: its names, its catalogue, its virtual paths and each leaf's traits."""

import math
import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from leafkit.errors import ImageError, InputError

#: Fingerprints depend on the path alone, so increment this whenever the drawings change.
DRAWING_VERSION = 4
MAX_LEAVES = 1_000_000
SLIDES, PLATES = "Slides", "Plates"  # the two collections
#: Needle directions of each planted mark, in degrees anticlockwise from the horizontal.
MARK_ANGLES = {
    "level raphides": (0,),
    "rising hairs": (45,),
    "upright resin canals": (90,),
    "falling hairs": (135,),
    "square sclereid lattice": (0, 90),
    "gently rising raphides": (22,),
    "steeply falling fibres": (112,),
    "diagonal sclereid lattice": (45, 135),
    "steeply rising fibres": (68,),
    "gently falling raphides": (158,),
    "tilted sclereid lattice": (22, 112),
}
LEVEL_HEIGHTS = {"base": 0.17, "middle": 0.5, "apex": 0.83}  # fractions of the leaf's height
_ZONES = [(level, band) for band in ("margin", "interior") for level in LEVEL_HEIGHTS]
_MARKED_SPECIES_FRACTION = 0.8

# Fractions of a trait's variance that arise in the order, family, genus, species and leaf.
# Fine venation depends more on the family than shape does, so a higher resolution is more accurate.
_VARIANCE = np.array([[0.2, 0.12, 0.16, 0.45, 0.07]]).T
_FINE_VARIANCE = np.array([[0.3, 0.5, 0.07, 0.1, 0.03]]).T
_FINE_TRAITS = ("areole_size", "free_veinlets", "veinlet_width")

# One order per row, named after its first family. Name stem: leaf counts out of 400 and of 7,597.
_FLORA = (
    {"Pixel": (40, 776), "Megabyt": (30, 254), "Bitmap": (14, 95), "Gif": (0, 47), "Jpeg": (0, 46)},
    {"Figment": (36, 455), "Daydream": (30, 350), "Reveri": (0, 85), "Whims": (0, 45)},
    {"Kernel": (34, 449), "Tensor": (28, 244), "Logarithm": (0, 77), "Eigen": (0, 44)},
    {"Widget": (32, 434), "Gizm": (16, 207), "Knickknack": (0, 46), "Thingam": (0, 43)},
    {"Nusquam": (32, 365), "Utopi": (15, 193), "Erewhon": (0, 45), "Neverland": (0, 41)},
    {"Quibbl": (28, 311), "Riddl": (0, 73)},
    {"Doodl": (28, 192), "Squiggl": (0, 130), "Scrawl": (0, 44)},
    {"Bogus": (13, 191), "Humbug": (0, 70), "Hoax": (0, 43)},
    {"Origam": (6, 184), "Papyromach": (0, 67), "Cardboard": (0, 41)},
    {"Jabberwock": (5, 184), "Snark": (0, 67), "Boojum": (0, 40)},
    {"Debug": (4, 138), "Boolean": (0, 66), "Recurs": (0, 42)},
    {"Zigzag": (4, 134), "Curlicu": (0, 45), "Loopdeloop": (0, 39)},
    {"Placeb": (3, 123), "Ersatz": (0, 44), "Mockup": (0, 38)},
    {"Gobbledyg": (2, 46), "Balderdash": (0, 43), "Twaddl": (0, 39)},
    {"Teapot": (0, 58), "Saucer": (0, 26)},
    {"Moonbeam": (0, 57), "Stardust": (0, 25)},
    {"Flimflam": (0, 41), "Hokum": (0, 30)},
    {"Loremips": (0, 39), "Foobar": (0, 31)},
    {"Abracadabr": (0, 37), "Hocuspoc": (0, 30)},
    {"Gargoyl": (0, 45)},
    {"Kazoo": (0, 44)},
    {"Spaghett": (0, 43)},
    {"Conundr": (0, 42)},
    {"Yonder": (0, 42)},
    {"Hullabal": (0, 41)},
    {"Zilch": (0, 40)},
    {"Makebeliev": (0, 39)},
    {"Whatnot": (0, 38)},
    {"Clockwork": (0, 45)},
    {"Jigsaw": (0, 29)},
)
_FAMILY_ORDERS = {f"{stem}aceae": f"{next(iter(row))}ales" for row in _FLORA for stem in row}
_FAMILY_SIZES = np.array([*row.values() for row in _FLORA])
_FAMILIES_BY_SIZE = np.array([*_FAMILY_ORDERS])[np.lexsort(-_FAMILY_SIZES.T[::-1])].tolist()
_LEAVES_PER_GENUS, _MAX_LEAVES_PER_SPECIES, _PLATE_INTERVAL = 9, 3, 3

_PREFIXES = ("", "Pseudo", "Micro", "Neo", "Archi", "Crypto", "Hemi", "Xeno")
_SUFFIXES = ("ia", "opsis", "anthus", "odendron", "ophyllum", "ocarpus", "ella", "oxylon")
_SYLLABLES = [consonant + vowel for consonant in "bdglmnprstvz" for vowel in "aeiou"]
# Both are coprime to the number of epithets, so that consecutive species share no syllable.
_EPITHET_STRIDE, _FAMILY_EPITHET_OFFSET = 133_499, 7919
_PATH_PATTERN = re.compile(
    rf"synthetic:v{DRAWING_VERSION}-([0-9]{{1,20}})-([A-Za-z]+)-([A-Za-z]+)-([a-z]+)"
    rf"-({SLIDES}|{PLATES})-([0-9])"
)


class Specimen(NamedTuple):
    """The fields of a synthetic path, which determine one leaf."""

    seed: int
    family: str
    genus: str
    epithet: str
    collection: str
    number: int

    @classmethod
    def from_path(cls, path: str | PurePath) -> Specimen:
        """Parse `path`; raise ImageError if it is not a leaf of this `DRAWING_VERSION`."""
        match = _PATH_PATTERN.fullmatch(str(path))
        if not match or match[2] not in _FAMILY_ORDERS:
            raise ImageError(
                f"{path} is not a leaf of this version's synthetic herbarium; "
                'load_catalog("synthetic") lists its leaves'
            )
        return cls(int(match[1]), match[2], match[3], match[4], match[5], int(match[6]))


class Traits(NamedTuple):
    """A leaf's morphological characters, each uniform on [0, 1] across the flora."""

    width: float
    widest_position: float
    bluntness: float
    drip_tip: float
    cordate_base: float
    lobing: float
    teeth: float
    tooth_count: float
    tooth_shape: float
    midvein_width: float
    looping: float
    basal_veins: float
    vein_count: float
    vein_angle: float
    vein_width: float
    percurrent_tertiaries: float
    areole_size: float
    free_veinlets: float
    veinlet_width: float
    marginal_vein: float
    stain: float

    @property
    def is_pinnately_lobed(self) -> bool:
        """Whether the leaf has lobes along the midvein, as 7% of the flora do."""
        return self.lobing < 0.07

    @property
    def is_palmate(self) -> bool:
        """Whether the leaf has several primary veins, as 10% of the flora do."""
        return self.lobing > 0.9


class PlantedTrait(NamedTuple):
    """A family's diagnostic trait.

    Attributes
    ----------
    mark : str
        A key of `MARK_ANGLES`.
    level : {"base", "middle", "apex"}
    band : {"margin", "interior"}
    present : bool
        Whether the leaf's species has the trait.
    """

    mark: str
    level: str
    band: str
    present: bool


def is_synthetic(source: object) -> bool:
    """Return whether `source` is "synthetic", "synthetic:N" or the path of a synthetic leaf.

    Parameters
    ----------
    source : object

    Returns
    -------
    bool
    """
    if isinstance(source, PurePath):  # Path("synthetic") is an ordinary directory
        return str(source).startswith("synthetic:")
    return isinstance(source, str) and source.partition(":")[0] == "synthetic"


def make_synthetic_catalog(n_leaves: int = 400, seed: int = 0) -> pd.DataFrame:
    """List a synthetic herbarium, without drawing any leaf.

    Parameters
    ----------
    n_leaves : int
        7,597 gives the class sizes of Wilf et al. (2016). 400 supports the same experiments at a
        quarter of their thresholds.
    seed : int
        Determines the traits of every taxon.

    Returns
    -------
    DataFrame of `n_leaves` rows, with the columns of `load_catalog`
    """
    if not isinstance(n_leaves, Integral) or not 1 <= n_leaves <= MAX_LEAVES:
        raise InputError(f"a synthetic herbarium has 1 to {MAX_LEAVES:,} leaves, got {n_leaves!r}")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**64:
        raise InputError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
    # A small herbarium has a few large families; a large one also has a long tail of rare taxa.
    totals = _FAMILY_SIZES.sum(axis=0)
    tail_weight = float(np.interp(n_leaves, totals, [0, 1]))
    counts = _apportion_total(n_leaves, (_FAMILY_SIZES / totals) @ [1 - tail_weight, tail_weight])
    rows = []
    for (family, order), count in zip(_FAMILY_ORDERS.items(), counts, strict=True):
        for leaf in _generate_specimens(int(seed), family, count, tail_weight):
            path = f"synthetic:v{DRAWING_VERSION}-" + "-".join(map(str, leaf))
            name = f"{leaf.genus} {leaf.epithet}"
            specimen = f"{leaf.collection} {name} {leaf.number}"
            rows.append((path, specimen, name, leaf.genus, family, order, leaf.collection))
    columns = ["path", "specimen", "species", "genus", "family", "order", "collection"]
    catalog = pd.DataFrame(rows, columns=columns, dtype="string")
    return catalog.assign(label=catalog["family"], lineage=catalog["species"])


def planted_trait(path: str | PurePath) -> PlantedTrait:
    """Describe the diagnostic trait of a synthetic leaf's family. `draw_leaf` returns its mask.

    Parameters
    ----------
    path : str or path
        From the synthetic catalogue.

    Returns
    -------
    PlantedTrait
    """
    leaf = Specimen.from_path(path)
    # 11 marks and 6 zones are coprime, so each of the 66 largest families has a unique pair.
    index = _FAMILIES_BY_SIZE.index(leaf.family) + leaf.seed
    mark, (level, band) = list(MARK_ANGLES)[index % len(MARK_ANGLES)], _ZONES[index % len(_ZONES)]
    rng = make_rng(leaf.seed, "marked", leaf.genus, leaf.epithet)
    return PlantedTrait(mark, level, band, rng.random() < _MARKED_SPECIES_FRACTION)


def sample_traits(leaf: Specimen) -> Traits:
    """Sample the traits of `leaf` as a sum of one Gaussian step per rank, shared by relatives.

    Parameters
    ----------
    leaf : Specimen

    Returns
    -------
    Traits
    """
    ancestry = (_FAMILY_ORDERS[leaf.family], leaf.family, leaf.genus, leaf.epithet, leaf.number)
    steps = [
        make_rng(leaf.seed, *ancestry[: rank + 1]).normal(size=len(Traits._fields))
        for rank in range(len(ancestry))
    ]
    variance = np.where(np.isin(Traits._fields, _FINE_TRAITS), _FINE_VARIANCE, _VARIANCE)
    z_scores = (np.sqrt(variance) * steps).sum(axis=0)
    return Traits(*(0.5 * math.erfc(z / math.sqrt(2)) for z in z_scores))


def scale_trait(trait: float, low: float, high: float) -> float:
    """Map `trait` linearly from [0, 1] to [`low`, `high`].

    Parameters
    ----------
    trait, low, high : float

    Returns
    -------
    float
    """
    return low + trait * (high - low)


def make_rng(seed: int, *names: object) -> np.random.Generator:
    """Return a random generator that is determined by `seed` and `names`.

    Parameters
    ----------
    seed : int
    *names : object

    Returns
    -------
    numpy.random.Generator
    """
    return np.random.default_rng([seed, *" ".join(map(str, names)).encode()])


def _apportion_total(total: int, weights: np.ndarray) -> list[int]:
    """Split `total` into integers proportional to `weights`, by largest remainder."""
    exact = total * weights / weights.sum()
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()


def _generate_specimens(seed: int, family: str, total: int, tail: float) -> Iterator[Specimen]:
    """Yield `total` leaves of `family`. A higher `tail` in [0, 1] gives more rare taxa."""
    genus_count = int(np.clip(total // _LEAVES_PER_GENUS, 1, len(_PREFIXES) * len(_SUFFIXES)))
    zipf_weights = np.arange(1.0, genus_count + 1) ** -(0.3 + 0.8 * tail)
    same_species_probability = 0.4 - 0.33 * tail
    rng, position = make_rng(seed, family), 0
    for index, count in enumerate(_apportion_total(total, zipf_weights)):
        prefix, suffix = divmod(index, len(_SUFFIXES))
        genus = (_PREFIXES[prefix] + family.removesuffix("aceae") + _SUFFIXES[suffix]).capitalize()
        epithet, number = "", 0
        for sample in rng.random(count):
            if number in (0, _MAX_LEAVES_PER_SPECIES) or sample >= same_species_probability:
                epithet, number = _make_epithet(position + _FAMILY_EPITHET_OFFSET * len(family)), 0
            position, number = position + 1, number + 1
            collection = SLIDES if position % _PLATE_INTERVAL else PLATES
            yield Specimen(seed, family, genus, epithet, collection, number)


def _make_epithet(index: int) -> str:
    """Return a three-syllable word that is unique among 216,000 consecutive values of `index`."""
    base, code = len(_SYLLABLES), index * _EPITHET_STRIDE
    return "".join(_SYLLABLES[code // base**digit % base] for digit in range(3)) + "ficta"
