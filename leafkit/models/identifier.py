"""`Identifier`, a trained model that suggests taxa for unknown leaves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from leafkit._parallel import map_parallel
from leafkit.data.images import get_source_name, resize_to_fit
from leafkit.errors import ImageError, InputError, UnsupportedError, convert_image_errors
from leafkit.models.batch import Batch, ScoredLeaf
from leafkit.models.metadata import ModelMetadata, Specimen
from leafkit.models.method import Model
from leafkit.models.prediction import Prediction
from leafkit.models.queries import Query, list_queries, resolve_candidates
from leafkit.models.reliability import Reliability, score_features
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.preprocessing.loading import load_leaf, load_leaves_by_index
from leafkit.preprocessing.pipeline import LEAF_SELECTIONS, Leaf

_PREVIEW_SIDE = 512  # pixels; the longer side of `Prediction.picture`
_MAX_LISTED_ENTRIES = 10  # of each list in a model's summary
_DEFAULT_COVERAGE = 0.9
_RETRAINING_NOTICE = "the model is of format 1; train it again for "


@dataclass(frozen=True)
class Identifier:
    """A trained model that suggests taxa for unknown leaves; see `train` and `load_model`.

    Attributes
    ----------
    model : Model
        The fitted encoder and classifier.
    metadata : ModelMetadata
    specimens : list of Specimen
        One for each row of `model.references`.
    reliability : Reliability or None
        The held-out scores and the additional classifiers. None in a file of format 1.
    """

    model: Model
    metadata: ModelMetadata
    specimens: list[Specimen]
    reliability: Reliability | None = None

    def identify(
        self,
        images: Any,
        *,
        top: int | None = None,
        candidates: Iterable[str] | None = None,
        by: str | None = None,
        coverage: float | None = None,
        leaves: str = "largest",
        segmenter: str | None = None,
        masks: str | Path | None = None,
        explain: bool = True,
        jobs: int = -1,
    ) -> list[Prediction]:
        """Suggest taxa for each leaf, or for each specimen.

        Parameters
        ----------
        images : image, table or iterable of these
            An image is a path, a directory, an array, a Pillow image or a binary file. A table is
            a DataFrame or a CSV, TSV or xlsx file; its labels go to `score_predictions`.
        top : int, optional
            The maximum number of suggestions. By default 5, or the conformal set if it is larger.
        candidates : iterable of str, optional
            The only taxa to suggest; their probabilities sum to 1. Names are case-insensitive,
            and may be comma-separated or former family names.
        by : {"specimen", "folder"}, optional
            Pool the leaves of each specimen, or of each directory. A specimen is given by the
            table or the file name, and is otherwise one image.
        coverage : float, optional
            The fraction of conformal sets that should contain the actual taxon; by default 0.9.
        leaves : {"largest", "all"}
            Which leaves of each image to identify.
        segmenter : {"classical", "sam", "auto"}, optional
            By default, the one with which the model was trained.
        masks : str or Path, optional
            A directory of masks made elsewhere, as in `evaluate`.
        explain : bool
            Whether to compute each prediction's `picture` and `attribution`.
        jobs : int
            The number of threads; -1 uses every core.

        Returns
        -------
        list of Prediction
            One for each leaf or pool, in input order. An unreadable image gets an `error`.
        """
        if top is not None and top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if coverage is not None and not 0 < coverage < 1:
            raise InputError(f"coverage must be a fraction between 0 and 1, not {coverage}")
        if self.reliability is None and (by or coverage):
            raise UnsupportedError(_RETRAINING_NOTICE + ("pooling (by)" if by else "coverage"))
        if leaves not in LEAF_SELECTIONS:
            raise InputError(f"leaves must be one of {', '.join(LEAF_SELECTIONS)}, not {leaves!r}")
        class_indices = resolve_candidates(candidates, self.model.classes)
        options = {
            "resolution": self.metadata.resolution,
            "prepare": self.metadata.prepare,
            "colour": self.model.encoder.needs_colour,
            "segmenter": self._resolve_segmenter(segmenter),
        }

        def score_query(query: Query) -> list[ScoredLeaf]:
            try:
                with convert_image_errors(name := get_source_name(query.source)):
                    return [
                        self._score_leaf(query, index, leaf, class_indices, explain)
                        for index, leaf in _load_query(query, leaves, options).items()
                    ]
            except ImageError as error:
                cause = str(error).removeprefix(f"{name}: ")
                failure = Prediction(query.path, {}, error=cause, leaf_index=query.leaf_index)
                return [ScoredLeaf(query, replace(failure, actual=query.actual), None)]

        queries = list_queries(images, self.metadata.rank, by, masks)
        results = map_parallel(score_query, queries, jobs=jobs, label="identifying")
        batch = Batch(
            [leaf for result in results for leaf in result],
            self.model.classes,
            class_indices,
            self.metadata,
            self.reliability,
            top,
            coverage or _DEFAULT_COVERAGE,
        )
        predictions = batch.predict_pools(by) if by else batch.predict_leaves()
        if candidates is None:
            return predictions
        names = tuple(self.model.classes[index] for index in class_indices)
        return [replace(prediction, candidates=names) for prediction in predictions]

    def get_protocol(self) -> str:
        """Return the validation protocol, which states if test species may have been seen."""
        metadata, protocol = self.metadata, self.metadata.validation.protocol
        # Files of release 0.1.0 do not record seen species, so infer them from the specimens.
        unnamed_count = sum(not specimen.species for specimen in self.specimens)
        if (
            metadata.validation.possibly_seen_species is None
            and metadata.rank in ("genus", "family", "order")
            and (metadata.keep_together == "specimen" or 2 * unnamed_count >= len(self.specimens))
        ):
            return f"{protocol}; recognition of possibly seen species"
        return protocol

    def __repr__(self) -> str:
        metadata, score = self.metadata, self.metadata.validation
        lines = [
            f"Method {metadata.method}: {len(self.model.classes)} classes ({metadata.rank}), "
            f"learned from {len(self.specimens):,} {'synthetic ' if metadata.synthetic else ''}"
            f"images at {metadata.resolution} px",
            f"Validation on {len(score.classes)} classes ({self.get_protocol()}): "
            f"first suggestion right {score.accuracy:.1%}, among the first five "
            f"{score.top5:.1%}, chance {score.chance:.1%}",
            f"Unknown images are prepared, with the segmenter {metadata.segmenter or 'classical'}"
            if metadata.prepare
            else "Unknown images are only resized",
        ]
        if self.reliability is None:
            features = "fragments, pooling, sets, orders and the flag for another taxon"
            lines.append(_RETRAINING_NOTICE.capitalize() + features)
        elif self.reliability.fragments is None:
            lines.append("Fragments are not detected: each image is scored as a whole leaf")
        classes = [f"{name}: {reason}" for name, reason in metadata.classes_left_out.items()]
        for heading, entries in (
            (f"Classes left out ({len(classes):,})", classes),
            (f"Images left out ({len(metadata.left_out):,})", metadata.left_out),
            ("Flagged by preparation, and kept", metadata.flagged),
        ):
            if entries:
                lines += [f"{heading}:", *(f"  {entry}" for entry in entries[:_MAX_LISTED_ENTRIES])]
                if (omitted_count := len(entries) - _MAX_LISTED_ENTRIES) > 0:
                    lines.append(f"  and {omitted_count:,} more")
        return "\n".join(lines)

    def _resolve_segmenter(self, segmenter: str | None) -> str:
        """Return `segmenter` or the model's own, after checking that it is available."""
        if segmenter is not None or not self.metadata.prepare:
            return resolve_segmenter(segmenter or "classical")
        try:
            return resolve_segmenter(self.metadata.segmenter or "classical")
        except InputError as error:
            raise UnsupportedError(
                f"the model was trained with segmenter={self.metadata.segmenter!r}, which is "
                f"unavailable: {error}. To accept different masks, pass segmenter='classical' "
                "(--segmenter classical)"
            ) from error

    def _score_leaf(
        self, query: Query, index: int | None, leaf: Leaf, class_indices: np.ndarray, explain: bool
    ) -> ScoredLeaf:
        """Compute everything about one leaf that does not depend on the rest of its batch."""
        model, fragments = self.model, self.reliability and self.reliability.fragments
        features = model.encoder.encode(leaf)
        if len(features) != (expected := model.references.shape[1]):
            raise InputError(f"the encoder gives {len(features)} features, expected {expected}")
        scores = score_features(model, self.metadata.temperature, self.reliability, features[None])
        if fragments and scores.is_fragment[0]:
            model = replace(model, classifier=fragments.classifier)
        taxon = model.classes[class_indices[scores.logits[0, class_indices].argmax()]]
        is_seen = any(specimen.species == query.species for specimen in self.specimens)
        prediction = Prediction(
            query.path,
            {},
            similar=tuple(self.specimens[row] for row in scores.nearest[0]),
            flags=leaf.flags,
            picture=resize_to_fit(leaf.grey, _PREVIEW_SIDE) if explain else None,
            attribution=model.compute_attribution(leaf, taxon)
            if explain and model.explains
            else None,
            leaf_index=index,
            incomplete=bool(scores.is_fragment[0]) if fragments else None,
            actual=query.actual,
            seen_species=is_seen if query.species else None,
        )
        return ScoredLeaf(query, prediction, scores)


def _load_query(query: Query, leaves: str, options: dict[str, Any]) -> dict[int | None, Leaf]:
    """Load the leaves of one image, by `leaf_index`. `options` go to `load_leaf`."""
    source, index, options = query.source, query.leaf_index, options | {"mask_path": query.mask}
    if isinstance(source, Path) and source.is_dir():
        raise ImageError("the directory contains no images")
    if leaves == "largest" or index is not None:
        return {index: load_leaf(source, leaf_index=index, **options)}
    by_index = load_leaves_by_index(source, leaves=leaves, **options)
    if not any(by_index.values()):
        raise ImageError("every leaf is excluded by the user")
    return {index: leaf for index, leaf in by_index.items() if leaf}
