"""What a trained model records about its training images, settings and validation."""

from dataclasses import dataclass
from typing import NamedTuple


class Specimen(NamedTuple):
    """A training image.

    Attributes
    ----------
    file : str
        The file name, without its directory.
    species : str
        Empty if unknown.
    taxon : str
        The image's class.
    thumbnail : bytes
        A JPEG.
    """

    file: str
    species: str
    taxon: str
    thumbnail: bytes


@dataclass(frozen=True)
class ValidationScore:
    """The cross-validation result of a model's method on its training collection.

    Attributes
    ----------
    accuracy, accuracy_sd, top5, chance : float
        Fractions, as in `Result.to_dict`.
    classes : list of str
        The classes that could be validated.
    repeats : int
        The number of splits.
    protocol : str
        What the splits kept together.
    possibly_seen_species : bool or None
        Whether test species may also have been in training. None in a file of release 0.1.0.
    """

    accuracy: float
    accuracy_sd: float
    top5: float
    chance: float
    classes: list[str]
    repeats: int
    protocol: str
    possibly_seen_species: bool | None = None


@dataclass(frozen=True)
class ModelMetadata:
    """How a model was trained, calibrated and validated.

    Attributes
    ----------
    method, rank, min_images, resolution, keep_together, seed
        The arguments of `train`, with defaults resolved.
    prepare : bool
        Whether unknown images are segmented and oriented, or only resized.
    synthetic : bool
        Whether the training images are synthetic.
    temperature : float
        The divisor of the scores in the softmax.
    similarity_threshold : float
        An image is unfamiliar if its similarity to every training image is below this.
    validation : ValidationScore
    classes_left_out : dict of str to str
        The reason for each excluded class.
    left_out : list of str
        "file name: reason" for each excluded image.
    leafkit_version : str
        The release that trained the model.
    flagged : list of str or None
        The counts of quality flags by class. None in a file of release 0.1.0.
    segmenter : str or None
        The segmenter of the training images, and of unknown images. None in a file of format 1,
        which means "classical".
    orders : dict of str to str, or None
        The order of each class whose images are all in one order. None at other ranks than family,
        genus and species.
    """

    method: str
    rank: str
    min_images: int
    resolution: int
    keep_together: str | None
    seed: int
    prepare: bool
    synthetic: bool
    temperature: float
    similarity_threshold: float
    validation: ValidationScore
    classes_left_out: dict[str, str]
    left_out: list[str]
    leafkit_version: str
    flagged: list[str] | None = None
    segmenter: str | None = None
    orders: dict[str, str] | None = None
