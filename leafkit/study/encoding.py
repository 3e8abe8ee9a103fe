"""Fit encoders to stored leaves and encode them, in parallel and through the cache."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from sklearn.base import clone

from leafkit._cache import (
    Arrays,
    EntryKind,
    compute_key,
    get_or_compute,
    get_size_limit,
    has_entry,
    is_cacheable,
    read_entry,
    tag_key,
)
from leafkit._entry_lock import lock_entry
from leafkit._parallel import (
    Jobs,
    count_workers,
    limit_native_threads,
    map_parallel,
    stream_parallel,
)
from leafkit.errors import ImageError, InputError
from leafkit.models.encoder import Encoder, LeafSequence
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.images import EncodingError, StoredLeaf, catch_image_error, compute_leaves_key

#: The fraction of the cache that the features of one pass over the images may fill.
_MAX_FEATURE_FRACTION = 0.4

#: An unfitted encoder, with its training leaves and their labels.
type Training = tuple[Encoder, Sequence[StoredLeaf], np.ndarray | None]


class _StoredLeafSequence(LeafSequence):
    """Leaves that are loaded on demand. Encoders inside a pipeline use the cache through it."""

    def __init__(self, leaves: Sequence[StoredLeaf], jobs: Jobs) -> None:
        super().__init__(leaves)
        self.jobs = jobs

    def load_item(self, item: StoredLeaf) -> Leaf:
        return item.load()

    def fit_encoder(self, encoder: Encoder, labels: np.ndarray | None) -> None:
        encoder.set_fitted_state(_load_fitted_state(encoder, self.items, labels, self.jobs))

    def apply_encoder(self, encoder: Encoder) -> np.ndarray:
        key = _compute_encoder_key(encoder)
        rows = _map_leaves(partial(_encode_leaf, encoder, key), self.items, self.jobs, "encoding")
        features, first_path = np.empty(0), ""
        with closing(rows):  # stops the workers after an error
            for index, (leaf, row) in enumerate(rows):  # np.stack would hold every row twice
                if index == 0:
                    features, first_path = np.empty((len(self), *row.shape), row.dtype), leaf.path
                if row.shape != features.shape[1:]:
                    raise InputError(
                        f"{leaf.path}: the encoder returned {row.size} features, but "
                        f"{features[0].size} for {first_path}; every image needs the same count"
                    )
                features[index] = row
        return features


def encode_leaves(encoder: Encoder, leaves: Sequence[StoredLeaf], jobs: Jobs = -1) -> np.ndarray:
    """Encode images through the cache.

    Parameters
    ----------
    encoder : Encoder
        A fitted encoder.
    leaves : sequence of StoredLeaf
    jobs : int or Executor

    Returns
    -------
    ndarray of shape (n_leaves, n_features)

    Raises
    ------
    InputError
        If an image has a non-finite feature, or another feature count than the first.
    """
    with limit_native_threads():
        features = encoder.transform(_StoredLeafSequence(leaves, jobs))
    for leaf, row in zip(leaves, features, strict=True):
        if not np.isfinite(row).all():
            index = np.isfinite(row).argmin()
            raise InputError(
                f"{leaf.path}: the encoder returned {row[index]} for feature {index}; "
                "features must be finite"
            )
    return features


def fit_encoder(
    encoder: Encoder, leaves: Sequence[StoredLeaf], labels: np.ndarray | None, jobs: Jobs = -1
) -> Encoder:
    """Fit a clone of `encoder` through the cache.

    Parameters
    ----------
    encoder : Encoder
    leaves : sequence of StoredLeaf
    labels : ndarray of shape (n_leaves,) or None
    jobs : int or Executor

    Returns
    -------
    Encoder
    """
    with limit_native_threads():
        return clone(encoder).fit(_StoredLeafSequence(leaves, jobs), labels)


def fit_encoders(trainings: Sequence[Training], jobs: Jobs) -> list[Encoder]:
    """Call `fit_encoder` for each split, side by side.

    Parameters
    ----------
    trainings : sequence of Training
    jobs : int or Executor

    Returns
    -------
    list of Encoder
    """
    thread_counts = _divide_threads([_compute_training_key(*each) for each in trainings], jobs)
    tasks = [(*each, count) for each, count in zip(trainings, thread_counts, strict=True)]
    return map_parallel(_run_fitting_task, tasks, jobs=jobs, label="learning")


def fit_shared_encoders(
    encoders: Sequence[Encoder],
    sources: Sequence[Sequence[StoredLeaf]],
    jobs: Jobs,
) -> list[Encoder]:
    """Fit an unsupervised encoder for each repeat, sampling each leaf once for all of them.

    Parameters
    ----------
    encoders : sequence of Encoder
        Unfitted, and seeded for their repeats. The first samples the leaves, and a leaf on which
        that fails is omitted.
    sources : sequence of sequence of StoredLeaf
        The training leaves of each encoder. The first's count sets every leaf's sample size.
    jobs : int or Executor

    Returns
    -------
    list of Encoder
    """
    sample_leaf = partial(catch_image_error, partial(_sample_leaf, encoders[0], len(sources[0])))
    keys = [
        compute_key(fit_shared_encoders, sample_leaf, encoder, compute_leaves_key(leaves))
        for encoder, leaves in zip(encoders, sources, strict=True)
    ]
    with lock_entry(compute_key("sampling", keys[0])):
        states = _load_shared_states(sample_leaf, encoders, sources, keys, jobs)
    return [clone(each).set_fitted_state(x) for each, x in zip(encoders, states, strict=True)]


def _load_shared_states(
    sample_leaf: Callable[[StoredLeaf], Any],
    encoders: Sequence[Encoder],
    sources: Sequence[Sequence[StoredLeaf]],
    keys: Sequence[str],
    jobs: Jobs,
) -> list[Arrays]:
    """Return the state under each of `keys`, sampling only the sources of the missing ones."""
    states = [read_entry(key) for key in keys]
    pending = [index for index, state in enumerate(states) if state is None]
    leaves = list(dict.fromkeys(leaf for index in pending for leaf in sources[index]))
    outputs = map_parallel(sample_leaf, leaves, jobs=jobs, label="sampling patches")
    samples = dict(zip(leaves, outputs, strict=True))
    thread_counts = _divide_threads(keys, count_workers(jobs))

    def learn_state(index: int) -> Arrays:
        usable = [x for leaf in sources[index] if not isinstance(x := samples[leaf], ImageError)]
        if not usable:
            raise EncodingError({leaf.path: str(samples[leaf]) for leaf in sources[index]})
        learner = clone(encoders[index])
        learner.n_jobs = thread_counts[index]
        return learner.learn(usable, None).get_fitted_state()

    def load_state(index: int) -> Arrays:
        return states[index] or get_or_compute(keys[index], partial(learn_state, index))

    return map_parallel(load_state, range(len(keys)), jobs=count_workers(jobs), label="learning")


def prefetch_features(
    encoders: dict[int, Encoder], leaves: Sequence[StoredLeaf], jobs: Jobs
) -> Generator[int]:
    """Cache the features of several splits in one pass, which loads and describes each leaf once.

    A pass covers as many splits as the cache has room for. None is made if the cache would not
    keep its features.

    Parameters
    ----------
    encoders : dict of Encoder
        Fits of one encoder, by the index of their split.
    leaves : sequence of StoredLeaf
    jobs : int or Executor

    Yields
    ------
    int
        Each key of `encoders`, after the pass that covers it.
    """
    # Without fitted state, all splits have the same features. Another `transform` has no cache.
    if not all(x.learns and type(x).transform is Encoder.transform for x in encoders.values()):
        yield from encoders
        return
    keys = {repeat: _compute_encoder_key(encoder) for repeat, encoder in encoders.items()}

    def encode_batch(repeats: Sequence[int], rows: Sequence[StoredLeaf]) -> None:
        encode_leaf = partial(_encode_leaf_jointly, tuple((keys[r], encoders[r]) for r in repeats))
        list(_map_leaves(encode_leaf, rows, jobs, "encoding"))

    batch_size = 1
    if len(keys) > 1 and all(map(is_cacheable, keys.values())):
        encode_batch(list(keys), leaves[:1])
        repeat = next(iter(keys))
        if entry := read_entry(_compute_row_key(encoders[repeat], keys[repeat], leaves[0])):
            split_bytes = len(leaves) * entry["row"].nbytes
            batch_size = max(1, int(_MAX_FEATURE_FRACTION * get_size_limit() / split_bytes))
    for repeats in batched(keys, batch_size, strict=False):
        if len(repeats) > 1:
            encode_batch(repeats, leaves)
        yield from repeats


def _divide_threads(keys: Sequence[str], jobs: Jobs) -> list[int]:
    """Return a thread count for each fit, given the cache keys of their states.

    Fitting is partly sequential, so fits run in parallel; the last few share all threads.
    """
    pending = [index for index, key in enumerate(keys) if not has_entry(key)]
    worker_count = count_workers(jobs)
    tail = pending[len(pending) - len(pending) % worker_count :]
    return [worker_count // len(tail) if index in tail else 1 for index in range(len(keys))]


def _compute_encoder_key(encoder: Encoder) -> str:
    return compute_key(_encode_leaf, encoder, encoder.learns and encoder.get_fitted_state())


def _compute_row_key(encoder: Encoder, encoder_key: str, leaf: StoredLeaf) -> str:
    # `outside_state` is read again here because a cluster's worker may have another device.
    key = compute_key(encoder_key, leaf.data_key, getattr(encoder, "outside_state", None))
    return tag_key(key, EntryKind.FEATURES) if encoder.learns else key


def _encode_leaf_jointly(fits: Sequence[tuple[str, Encoder]], leaf: StoredLeaf) -> np.ndarray:
    """Cache the missing features of `leaf`, for each pair (encoder key, encoder) in `fits`."""
    encoders = {_compute_row_key(encoder, key, leaf): encoder for key, encoder in fits}
    with lock_entry(compute_key("joint", list(encoders))), _name_leaf_in_errors(leaf):
        if missing := {key: encoder for key, encoder in encoders.items() if not has_entry(key)}:
            rows = fits[0][1].encode_jointly(leaf.load(), list(missing.values()))
            for key, row in zip(missing, rows, strict=True):
                get_or_compute(key, partial(dict, row=row))
    return np.empty(0)


@contextmanager
def _name_leaf_in_errors(leaf: StoredLeaf) -> Generator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while encoding {leaf.path}")
        raise


def _encode_leaf(encoder: Encoder, key: str, leaf: StoredLeaf) -> np.ndarray:
    row_key = _compute_row_key(encoder, key, leaf)
    with _name_leaf_in_errors(leaf):
        return get_or_compute(row_key, lambda: {"row": encoder.encode(leaf.load())})["row"]


def _compute_training_key(
    encoder: Encoder, leaves: Sequence[StoredLeaf], labels: np.ndarray | None
) -> str:
    """Return the cache key of the fitted state, shared by all experiments with this input."""
    used_labels = labels if encoder.supervised else None
    return compute_key(_load_fitted_state, encoder, compute_leaves_key(leaves), used_labels)


def _run_fitting_task(
    task: tuple[Encoder, Sequence[StoredLeaf], np.ndarray | None, Jobs],
) -> Encoder:
    return fit_encoder(*task)


def _load_fitted_state(
    encoder: Encoder, leaves: Sequence[StoredLeaf], labels: np.ndarray | None, jobs: Jobs
) -> Arrays:
    """Return the state that `encoder` learns from `leaves`, through the cache."""

    def compute_state() -> Arrays:
        learner = clone(encoder)
        learner.n_jobs = count_workers(jobs)
        sample_leaf = partial(_sample_leaf, learner, len(leaves))
        samples = [each for _, each in _map_leaves(sample_leaf, leaves, jobs, "sampling patches")]
        return learner.learn(samples, labels if encoder.supervised else None).get_fitted_state()

    return get_or_compute(_compute_training_key(encoder, leaves, labels), compute_state)


def _sample_leaf(encoder: Encoder, image_count: int, leaf: StoredLeaf) -> np.ndarray:
    return encoder.sample(leaf.load(), image_count)


def _map_leaves(
    function: Callable[[StoredLeaf], np.ndarray],
    leaves: Sequence[StoredLeaf],
    jobs: Jobs,
    label: str,
) -> Generator[tuple[StoredLeaf, np.ndarray]]:
    """Yield each leaf with `function(leaf)`, then raise one EncodingError for all that failed."""
    reasons = {}
    work = partial(catch_image_error, function)
    results: Any = stream_parallel(work, leaves, jobs=jobs, label=label)
    with closing(results):
        for result, leaf in zip(results, leaves, strict=True):
            if isinstance(result, ImageError):
                reasons[leaf.path] = str(result)
            else:
                yield leaf, result
    if reasons:
        raise EncodingError(reasons)
