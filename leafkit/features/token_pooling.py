"""Pooling of a network's patch tokens over regions of a leaf, and the influence of each patch."""

from collections.abc import Callable

import numpy as np
import torch

from leafkit.features.backbone import limit_torch_threads

_MIN_RELATIVE_COVERAGE = 0.05  # of a patch that takes part in max pooling


@limit_torch_threads()
def pool_tokens(tokens: torch.Tensor, coverage: np.ndarray) -> torch.Tensor:
    """Summarise the tokens of one leaf as a feature vector.

    Parameters
    ----------
    tokens, coverage
        The result of `extract_tokens`.

    Returns
    -------
    Tensor of shape (n_layers * 8 * hidden_size,)
        For each layer: the class token; the mean patch token of the whole leaf, its margin, its
        interior, its apex and its base; and the standard deviation and maximum over the leaf.
    """
    y, coverage = np.repeat(np.linspace(0, 1, len(coverage)), coverage.shape[1]), coverage.ravel()
    regions = np.array([np.ones_like(y), 1 - coverage, coverage**7, (1 - y) ** 3, y**3])
    regions = regions * coverage + 1e-6
    weights = torch.from_numpy((regions / regions.sum(axis=1, keepdims=True)).astype(np.float32))
    patches = tokens[:, 1:]
    means = weights @ patches
    deviation = (weights[:1] @ (patches - means[:, :1]) ** 2 + 1e-8).sqrt()
    is_leaf = torch.from_numpy(coverage >= _MIN_RELATIVE_COVERAGE * coverage.max())
    maximum = patches[:, is_leaf].amax(1, keepdim=True)
    return torch.cat([tokens[:, :1], means, deviation, maximum], 1).ravel()


@limit_torch_threads()
def compute_token_influence(
    tokens: torch.Tensor, coverage: np.ndarray, gradient: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Estimate how much a score would decrease if a patch's tokens were the leaf's mean tokens.

    Parameters
    ----------
    tokens, coverage
        The result of `extract_tokens`.
    gradient : callable
        Maps a feature vector to the gradient of the score at that vector.

    Returns
    -------
    ndarray of shape (n_rows, n_columns)
        Values that sum to zero.
    """
    with torch.enable_grad():
        features = pool_tokens(tokens.requires_grad_(), coverage)
        upstream = torch.as_tensor(gradient(features.detach().numpy()), dtype=features.dtype)
        gradients = torch.autograd.grad(features, tokens, upstream)[0][:, 1:].numpy()
    patches = tokens.detach().numpy()[:, 1:]
    mean = np.average(patches, axis=1, weights=coverage.ravel() + 1e-6, keepdims=True)
    losses = (gradients * (patches - mean)).sum(axis=(0, 2)).reshape(coverage.shape)
    # Replacing any patch reduces the standard deviation. That common term localises nothing.
    return losses - losses.sum() * coverage / (coverage.sum() or 1)
