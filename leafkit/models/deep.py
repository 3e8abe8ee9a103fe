"""The method `deep`: features from a pretrained vision network, which is never fine-tuned."""

from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
import transformers
from sklearn.base import clone

from leafkit.errors import InputError
from leafkit.features import backbone, token_pooling
from leafkit.models.attribution import make_grid_attribution
from leafkit.models.classifiers import BalancedRidge
from leafkit.models.encoder import Attributor, Encoder
from leafkit.models.method import Method
from leafkit.preprocessing.loading import remove_background
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.pipeline import Leaf

_MIN_SIDE, _MAX_SIDE = 28, 2048


class DeepEncoder(Encoder):
    """Encode a leaf as pooled patch tokens, in colour if available. It has no fitted state.

    Parameters
    ----------
    checkpoint : str
        The name of a vision network on the Hugging Face hub, or a local directory, with
        safetensors weights.
    revision : str, optional
        A commit, tag or branch on the hub; by default the downloaded copy of `main`. `evaluate`
        and `train` replace it with the commit hash, or with the checksum of a local directory.
    side : int, optional
        The longer side of the network's input; for the default, see `extract_tokens`.
    quantize : bool
        Multiply in 8-bit integers, which is faster and less precise. It applies to DINOv2 on a
        processor with VNNI; elsewhere the network runs in floating point.
    n_jobs : int, optional
        The number of threads.
    """

    learns, needs_colour = False, True

    def __init__(
        self,
        checkpoint: str = "facebook/dinov2-small",
        *,
        revision: str | None = None,
        side: int | None = None,
        quantize: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.revision = revision
        self.side = side
        self.quantize = quantize
        self.n_jobs = n_jobs

    @property
    def outside_state(self) -> list:
        """Everything other than the parameters that affects the features, for cache keys."""
        revision = backbone.resolve_revision(str(self.checkpoint), self.revision)
        paths = sorted(Path(self.checkpoint).glob("*"))
        mtimes = [(str(path.resolve()), path.stat().st_mtime_ns) for path in paths]
        versions = str(torch.__version__), transformers.__version__
        return [revision, backbone.select_kernels(self.quantize), versions, mtimes]

    def check_parameters(self) -> None:
        """Raise InputError for an invalid `side`."""
        if self.side is not None and not _MIN_SIDE <= self.side <= _MAX_SIDE:
            raise InputError(f"side must be {_MIN_SIDE} to {_MAX_SIDE:,} px; got {self.side}")

    def pin_revision(self) -> Self:
        """Return a copy whose `revision` is immutable, downloading the weights if necessary."""
        revision = backbone.resolve_revision(str(self.checkpoint), self.revision)
        return clone(self).set_params(revision=revision)

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the pooled tokens of `leaf`; see `pool_tokens`."""
        return token_pooling.pool_tokens(*self._extract_tokens(leaf)).numpy()

    def prepare_attribution(self, leaf: Leaf) -> Attributor:
        """Compute the influence of each network patch; see `compute_token_influence`."""
        tokens, coverage = self._extract_tokens(leaf)
        compute_influence = partial(token_pooling.compute_token_influence, tokens, coverage)
        return lambda gradient: make_grid_attribution(compute_influence(gradient), leaf.grey.shape)

    def _extract_tokens(self, leaf: Leaf) -> tuple[torch.Tensor, np.ndarray]:
        self.check_parameters()
        leaf = remove_background(leaf)
        assert leaf.mask is not None
        rgb = to_rgb(leaf.grey) if leaf.colour is None else leaf.colour
        return backbone.extract_tokens(
            rgb, leaf.mask, str(self.checkpoint), self.side, self.revision, self.quantize
        )


def make_deep_method() -> Method:
    """Return the method `deep`."""
    return Method("deep", DeepEncoder(), BalancedRidge())
