"""A disk cache of preparation plans, so that each image is segmented once."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from PIL import Image

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.overrides import Override, hash_override
from leafkit.preprocessing.pipeline import PreparationPlan, plan_leaves
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Segmentation

_SAM_LIBRARIES = ("torch", "transformers")


def get_cached_plans(
    image: Image.Image, fingerprint: str, override: Override, leaves: str, segmenter: str
) -> list[PreparationPlan]:
    """Return `plan_leaves` of an image, from the cache if it is there.

    Parameters
    ----------
    image : PIL.Image.Image
        Decoded at full size, so that one entry serves every resolution.
    fingerprint : str
        Content hash of the source of `image`.
    override : Override
        Its `mask` must be None.
    leaves, segmenter : str
        As in `plan_leaves`.

    Returns
    -------
    list of PreparationPlan
    """
    # `compute_key` hashes the code of these functions.
    code = _compute_entry, _deserialize_plan, compute_segmenter_version(segmenter)
    key = compute_key(code, fingerprint, hash_override(override), leaves, segmenter)
    entry = get_or_compute(key, lambda: _compute_entry(image, override, leaves, segmenter))
    records: dict[str, Arrays] = {}
    for name, array in entry.items():
        index, field_name = name.split(":")
        records.setdefault(index, {})[field_name] = array
    return [_deserialize_plan(record, max(image.size)) for record in records.values()]


@cache
def compute_segmenter_version(segmenter: str | None) -> str:
    """Hash the dependencies of a segmenter that the hash of its loaded code does not cover.

    These are the package's weight files and, unless `segmenter` is "classical", the module that
    pins SAM's revision and the versions of the libraries that run it.

    Parameters
    ----------
    segmenter : {"classical", "sam", "auto"} or None

    Returns
    -------
    str
    """
    directory = Path(__file__).parent
    parts = [path.read_bytes() for path in sorted(directory.glob("*.json"))]
    if segmenter not in ("classical", None):
        parts.append((directory / "sam.py").read_bytes())
        parts += [version(library).encode() for library in _SAM_LIBRARIES]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def _compute_entry(image: Image.Image, override: Override, leaves: str, segmenter: str) -> Arrays:
    plans = plan_leaves(image, override, leaves=leaves, segmenter=segmenter)
    return {
        f"{index}:{name}": array
        for index, plan in enumerate(plans)
        for name, array in _serialize_plan(plan).items()
    }


def _serialize_plan(plan: PreparationPlan) -> Arrays:
    threshold = plan.segmentation.threshold
    return {
        "matrices": np.array([plan.overview.matrix, plan.crop.matrix]),
        "sizes": np.array([plan.overview.size, plan.crop.size]),
        "mask": plan.segmentation.mask,
        "background": plan.segmentation.background,
        "threshold": np.array([] if threshold is None else [threshold]),
        "segmentation_flags": np.array(plan.segmentation.flags, str),
        "leaf_mask": plan.leaf_mask,
        "blade_mask": plan.blade_mask,
        "rotation": np.array(plan.rotation),
        "is_radiograph": np.array(plan.is_radiograph),
        "flags": np.array(plan.flags, str),
    }


def _deserialize_plan(record: Arrays, image_side: int) -> PreparationPlan:
    sizes = map(tuple, record["sizes"].tolist())
    overview, crop = map(Viewport, record["matrices"], sizes, strict=True)
    segmentation = Segmentation(
        record["mask"],
        record["background"],
        next(iter(record["threshold"].tolist()), None),
        tuple(map(QualityFlag, record["segmentation_flags"].tolist())),
    )
    return PreparationPlan(
        overview=overview,
        segmentation=segmentation,
        crop=crop,
        leaf_mask=record["leaf_mask"],
        blade_mask=record["blade_mask"],
        rotation=float(record["rotation"]),
        is_radiograph=bool(record["is_radiograph"]),
        image_side=image_side,
        user_mask=None,
        flags=tuple(map(QualityFlag, record["flags"].tolist())),
    )
