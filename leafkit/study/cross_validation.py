"""Cross-validation of one method on the splits of one plan.

Each split fits an encoder, encodes the images, compares them (if the method has a kernel or a
cost) and fits a classifier. Every stage is cached, so an interrupted run resumes where it stopped.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain, combinations_with_replacement, product
from typing import Any

import numpy as np
from sklearn.base import clone

from leafkit._cache import Arrays, compute_key, get_or_compute, has_entry
from leafkit._parallel import (
    Jobs,
    count_workers,
    limit_native_threads,
    stream_parallel,
    track_progress,
)
from leafkit.models.adapters import clone_with_seed
from leafkit.models.classifiers import KernelSVM, compute_class_scores, is_builtin
from leafkit.models.encoder import Encoder
from leafkit.models.method import Compare, Method, Model
from leafkit.models.sparse_coding import SparseCodingEncoder
from leafkit.study.chance import (
    EXTERNAL_PERMUTATION_LIMIT,
    estimate_chance,
    is_class_symmetric,
    make_predictor,
)
from leafkit.study.encoding import (
    encode_leaves,
    fit_encoder,
    fit_encoders,
    fit_shared_encoders,
    prefetch_features,
)
from leafkit.study.images import StoredLeaf, compute_leaves_key
from leafkit.study.splitting import SplitPlan

# Rows per block of a pairwise matrix. Independent of `jobs`, so that results are too.
_BLOCK_SIZE = 384
_CACHED_BLOCK_SIZE = 128


@dataclass(frozen=True)
class SplitFit:
    """The fitted estimators and the test scores of one split.

    Attributes
    ----------
    key : str
        Cache key of the split when it ran.
    encoder : Encoder
        Fitted to the training images.
    classifier : estimator
        Fitted to the training images. To save memory, a `KernelSVM` lacks `references_`, the
        training features, which `load_split_model` restores.
    scores : ndarray of shape (n_test, n_classes)
    chance_predictions : ndarray of shape (n_test,)
        Class indices predicted under the first permutation of the training labels.
    chance : float
        Accuracy averaged over permutations of the training labels.
    """

    key: str
    encoder: Encoder
    classifier: Any
    scores: np.ndarray
    chance_predictions: np.ndarray
    chance: float


@dataclass(frozen=True)
class CrossValidation:
    """Runs `method` on the splits of `plan`, each with its own training set and seed.

    Parameters
    ----------
    method : Method
    plan : SplitPlan
    jobs : int or Executor
        A thread count, or a cluster's executor.
    """

    method: Method
    plan: SplitPlan
    jobs: Jobs

    def run_splits(self) -> list[SplitFit]:
        """Fit and score every split."""
        repeats = range(len(self.plan.splits))
        encoders = dict(enumerate(self._fit_encoders()))
        keys = [self.compute_split_key(repeat) for repeat in repeats]
        pending = {r: encoders[r] for r in repeats if not has_entry(keys[r])}
        rows = np.unique(np.concatenate([*split for split in self.plan.splits]))
        prefetched = prefetch_features(pending, self.plan.get_leaves(rows), self.jobs)
        order = chain(prefetched, (repeat for repeat in repeats if repeat not in pending))
        fits = {
            repeat: self._run_split(repeat, encoders[repeat], keys[repeat])
            for repeat in track_progress(order, "splits", len(repeats))
        }
        return [fits[repeat] for repeat in repeats]

    def fit_model(self, repeat: int) -> Model:
        """Fit a model to the training set of split `repeat`, without testing it."""
        untrained, leaves, labels = self._get_training(repeat)
        encoder = fit_encoder(untrained, leaves, labels, self.jobs)
        features = encode_leaves(encoder, leaves, self.jobs)
        inputs = self.compute_training_inputs(repeat, encoder, features)
        classifier = self._fit_classifier(repeat, inputs, labels)
        return Model(encoder, classifier, self.method.compare, features)

    def compute_training_inputs(
        self, repeat: int, encoder: Encoder, features: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the classifier's training inputs in split `repeat`.

        Parameters
        ----------
        repeat : int
        encoder : Encoder
            The split's fitted encoder.
        features : ndarray of shape (n_train, n_features), optional
            The training features, if already computed.

        Returns
        -------
        ndarray of shape (n_train, n_features), or (n_train, n_train) with `method.compare`
        """
        train = self.plan.splits[repeat].train
        if self.method.compare and not encoder.learns:
            return self._shared_inputs[np.ix_(train, train)]
        features = self._encode_rows(encoder, train) if features is None else features
        return self._compare_features(features)

    def compute_split_key(self, repeat: int) -> str:
        """Return a cache key of the data, settings and code behind split `repeat`."""
        plan, split = self.plan, self.plan.splits[repeat]
        sides = [(compute_leaves_key(plan.get_leaves(rows)), plan.labels[rows]) for rows in split]
        design = (plan.settings.seed, repeat, plan.groups[split.train])
        sources = self._get_codebook_leaves()
        codebook = sources and (len(sources[0]), compute_leaves_key(sources[repeat]))
        return compute_key(CrossValidation, self.method, sides, design, codebook)

    def _get_codebook_leaves(self) -> list[list[StoredLeaf]] | None:
        return self.plan.codebook_leaves if has_shared_codebook(self.method, self.plan) else None

    def _fit_encoders(self) -> list[Encoder]:
        trainings = [self._get_training(repeat) for repeat in range(len(self.plan.splits))]
        if sources := self._get_codebook_leaves():
            encoders = [encoder for encoder, _, _ in trainings]
            return fit_shared_encoders(encoders, sources, self.jobs)
        return fit_encoders(trainings, self.jobs)

    def _get_training(self, repeat: int) -> tuple[Encoder, list[StoredLeaf], np.ndarray]:
        """Return the seeded, unfitted encoder of a split, and its training leaves and labels."""
        encoder, train = self.method.encoder, self.plan.splits[repeat].train
        if encoder.learns:
            encoder = clone_with_seed(encoder, derive_split_seed(self.plan.settings.seed, repeat))
        return encoder, self.plan.get_leaves(train), self.plan.labels[train]

    def _run_split(self, repeat: int, encoder: Encoder, key: str) -> SplitFit:
        """Fit and score one split. On a cache hit, the memoised closures are never called."""
        plan, (train, test) = self.plan, self.plan.splits[repeat]
        classes, indices = np.unique(plan.labels, return_inverse=True)
        seed = [plan.settings.seed, repeat]
        get_inputs = cache(partial(self._compute_inputs, repeat, encoder))

        def fit_classifier(class_indices: np.ndarray) -> Any:
            return self._fit_classifier(repeat, get_inputs()[0], classes[class_indices])

        get_classifier = cache(partial(fit_classifier, indices[train]))

        def compute_scores() -> Arrays:
            permuted = fit_classifier(np.random.default_rng(seed).permutation(indices[train]))
            scores = compute_class_scores(get_classifier(), get_inputs()[1])
            chance_scores = compute_class_scores(permuted, get_inputs()[1])
            return {"scores": scores, "chance_predictions": chance_scores.argmax(axis=1)}

        @cache
        def get_predictor() -> Callable[[np.ndarray], np.ndarray]:
            fitted, groups = get_classifier(), plan.groups[train]
            return make_predictor(fitted, fit_classifier, *get_inputs(), groups)

        def compute_chance() -> Arrays:
            is_fast = is_builtin(self.method.classifier)
            chance = estimate_chance(
                lambda permuted: get_predictor()(permuted),
                indices[train],
                indices[test],
                outcome["chance_predictions"],
                split_count=len(plan.splits),
                is_symmetric=is_class_symmetric(self.method.classifier),
                rng=np.random.default_rng([*seed, 1]),
                permutation_limit=np.inf if is_fast else EXTERNAL_PERMUTATION_LIMIT,
            )
            return {"chance": np.array(chance)}

        with limit_native_threads():
            outcome = get_or_compute(key, compute_scores)
            # The permutation count depends on the split count; the scores do not.
            chance = get_or_compute(compute_key(key, len(plan.splits)), compute_chance)["chance"]
            classifier = _get_or_fit_classifier(self.method.classifier, key, get_classifier)
        return SplitFit(key, encoder, classifier, chance=float(chance), **outcome)

    def _compute_inputs(self, repeat: int, encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
        """Return the classifier's training and test inputs."""
        train, test = split = self.plan.splits[repeat]
        if encoder.learns:
            train_features, test_features = (self._encode_rows(encoder, rows) for rows in split)
            test_inputs = self._compare_features(test_features, train_features)
            return self._compare_features(train_features), test_inputs
        inputs = self._shared_inputs
        if self.method.compare:
            return inputs[np.ix_(train, train)], inputs[np.ix_(test, train)]
        return inputs[train], inputs[test]

    @cached_property
    def _shared_inputs(self) -> np.ndarray:
        """Features or comparisons of all images, for an encoder that learns nothing."""
        keys = [leaf.data_key for leaf in self.plan.images.leaves]
        order = np.argsort(keys)  # cached blocks do not depend on the order of the catalogue
        features, inverse = self._encode_rows(self.method.encoder, order), np.argsort(order)
        if self.method.compare is None:
            return features[inverse]
        prefix = compute_key(self.method.encoder, StoredLeaf)
        row_keys = [prefix + keys[row] for row in order]
        matrix = _compute_pairwise(self.method.compare, features, None, self.jobs, row_keys)
        return matrix[np.ix_(inverse, inverse)]

    def _encode_rows(self, encoder: Encoder, rows: np.ndarray) -> np.ndarray:
        return encode_leaves(encoder, self.plan.get_leaves(rows), self.jobs)

    def _compare_features(
        self, features: np.ndarray, references: np.ndarray | None = None
    ) -> np.ndarray:
        compare, jobs = self.method.compare, count_workers(self.jobs)
        return _compute_pairwise(compare, features, references, jobs) if compare else features

    def _fit_classifier(self, repeat: int, inputs: np.ndarray, labels: np.ndarray) -> Any:
        groups = self.plan.groups[self.plan.splits[repeat].train]
        jobs, seed = count_workers(self.jobs), derive_split_seed(self.plan.settings.seed, repeat)
        with limit_native_threads():
            return self.method.fit_classifier(inputs, labels, groups, jobs, seed)


def has_shared_codebook(method: Method, plan: SplitPlan) -> bool:
    """Return whether `method` learns from `plan.codebook_leaves`, not from each training set.

    Parameters
    ----------
    method : Method
    plan : SplitPlan

    Returns
    -------
    bool
    """
    is_sparse_coding = isinstance(method.encoder, SparseCodingEncoder)
    return is_sparse_coding and not method.encoder.supervised and bool(plan.codebook_leaves)


def derive_split_seed(seed: int, repeat: int) -> int:
    """Return the estimators' `random_state` in split `repeat`. Published scores depend on it.

    Parameters
    ----------
    seed : int
    repeat : int
        Index of the split.

    Returns
    -------
    int
    """
    return int(hashlib.sha256(f"[{seed}, {repeat}]".encode()).hexdigest()[:7], 16)


def _get_or_fit_classifier(template: Any, split_key: str, fit: Callable[[], Any]) -> Any:
    """Return `fit()` without its training features, through the cache if its state is arrays."""

    def compute_state() -> Arrays:
        if type(template) is KernelSVM:
            vars(fit()).pop("references_", None)
        state = {name: value for name, value in vars(fit()).items() if name.endswith("_")}
        is_arrays = all(isinstance(v, np.ndarray | np.number | float | int) for v in state.values())
        # Other packages' estimators also have private state, and the cache holds no pickles.
        return state if is_arrays and is_builtin(template) else {}

    if not (state := get_or_compute(compute_key(split_key, "classifier"), compute_state)):
        return fit()
    classifier = clone(template)
    vars(classifier).update({name: np.asarray(value)[()] for name, value in state.items()})
    return classifier


def _compute_pairwise(
    compare: Compare,
    features: np.ndarray,
    references: np.ndarray | None,
    jobs: Jobs,
    row_keys: Sequence[str] | None = None,
) -> np.ndarray:
    """Return `compare(features, references)` by blocks; symmetric if `references` is None.

    With `row_keys`, a cache key for each row of a symmetric matrix, the blocks are cached.
    """
    size = _CACHED_BLOCK_SIZE if row_keys else _BLOCK_SIZE
    is_symmetric, others = references is None, features if references is None else references
    rows = [slice(start, start + size) for start in range(0, len(features), size)]
    columns = [slice(start, start + size) for start in range(0, len(others), size)]
    cells = list(combinations_with_replacement(rows, 2) if is_symmetric else product(rows, columns))
    code_key = compute_key(compare)
    tasks = [
        (
            features[y],
            None if is_symmetric and x == y else others[x],
            compute_key(code_key, row_keys[y], row_keys[x]) if row_keys else None,
        )
        for y, x in cells
    ]
    blocks = stream_parallel(partial(_compare_block, compare), tasks, jobs=jobs, label="comparing")
    matrix = np.empty((len(features), len(others)), np.float32)
    for block, (y, x) in zip(blocks, cells, strict=True):
        matrix[y, x] = block
        if is_symmetric:
            matrix[x, y] = block.T
    return matrix


def _compare_block(
    compare: Compare, task: tuple[np.ndarray, np.ndarray | None, str | None]
) -> np.ndarray:
    """Compute the block (rows, columns, cache key); columns of None mean a diagonal block."""
    rows, columns, key = task
    compute = partial(compare, rows, rows if columns is None else columns)
    return get_or_compute(key, lambda: {"block": compute()})["block"] if key else compute()
