"""scikit-learn's forest trees: grown without its per-tree overhead, and kept as plain arrays."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.tree._criterion import Gini
from sklearn.tree._splitter import BestSplitter
from sklearn.tree._tree import DepthFirstTreeBuilder, Tree

LARGEST_SEED = np.iinfo(np.int32).max
LEAF = -1


class Forest(NamedTuple):
    """The nodes of every tree, end to end. A child always comes after its parent."""

    roots: np.ndarray  # (trees,)
    children: np.ndarray  # (nodes, 2): left and right, or LEAF twice
    features: np.ndarray  # (nodes,) the column that a node tests
    thresholds: np.ndarray  # (nodes,) values up to this go left
    fractions: np.ndarray  # (leaves, k) class probabilities, in the order of the leaves


class Bootstraps(NamedTuple):
    """Each tree's draw of the rows, and the seed of its splitter."""

    counts: np.ndarray  # (trees, n)
    seeds: list[int]


class _Seed:
    """Stands in for the `RandomState` from which a splitter draws its one number."""

    value = 0

    def randint(self, *_: int) -> int:
        return self.value


def draw_bootstraps(n: int, weights: np.ndarray | None, n_trees: int, seed: int) -> Bootstraps:
    """The draws of `RandomForestClassifier(random_state=seed)`, in which weights set the odds."""
    generator = np.random.RandomState(seed)
    counts, seeds = np.empty((n_trees, n)), []
    if weights is not None:
        edges = np.cumsum(weights / weights.sum())
        edges /= edges[-1]
    for tree, tree_seed in enumerate(generator.randint(LARGEST_SEED, size=n_trees).tolist()):
        generator.seed(tree_seed)
        if weights is None:
            drawn = generator.randint(0, n, n)
        else:
            drawn = edges.searchsorted(generator.random_sample(n), side="right")
        counts[tree] = np.bincount(drawn, minlength=n)
        generator.seed(tree_seed)
        seeds.append(generator.randint(LARGEST_SEED))
    return Bootstraps(counts, seeds)


def grow_trees(
    X: np.ndarray, y: np.ndarray, k: int, draws: Bootstraps, n_features: int, leaf_size: int
) -> Iterator[Tree]:
    """One tree for each draw, as it is asked for, from float32 `X` and labels coded 0..k-1."""
    seed, n_classes = _Seed(), np.array([k], dtype=np.intp)
    splitter = BestSplitter(Gini(1, n_classes), n_features, leaf_size, 0.0, seed, None)
    builder = DepthFirstTreeBuilder(splitter, 2 * leaf_size, leaf_size, 0.0, LARGEST_SEED, 0.0)
    columns, targets = np.asfortranarray(X), y.astype(np.float64)[:, None].copy()
    for counts, seed.value in zip(draws.counts, draws.seeds, strict=True):
        tree = Tree(X.shape[1], n_classes, 1)
        builder.build(tree, columns, targets, counts)
        yield tree


def flatten(trees: Iterable[Tree]) -> Forest:
    """Join trees into one set of arrays."""
    roots, parts = [0], []
    for tree in trees:
        children = np.column_stack([tree.children_left, tree.children_right])
        fractions = tree.value[children[:, 0] == LEAF, 0]
        children[children != LEAF] += roots[-1]
        parts.append((children, tree.feature, tree.threshold, fractions))
        roots.append(roots[-1] + tree.node_count)
    return Forest(np.array(roots[:-1]), *map(np.concatenate, zip(*parts, strict=True)))


def mean_fractions(forest: Forest, X: np.ndarray, k: int) -> np.ndarray:
    """(n, k): the mean over the trees of the leaf that each row reaches."""
    if not _is_sound(forest, X.shape[1], k):
        raise ValueError("The forest's arrays do not form trees: the model is damaged. Retrain it.")
    splits = forest.children[:, 0] != LEAF
    nodes = np.repeat(forest.roots.astype(np.intp), len(X))
    moving = np.flatnonzero(splits[nodes])
    while moving.size:
        at = nodes[moving]
        right = X[moving % len(X), forest.features[at]] > forest.thresholds[at]
        nodes[moving] = forest.children[at, right.astype(np.intp)]
        moving = moving[splits[nodes[moving]]]
    total = np.zeros((len(X), k))
    for leaves in (np.cumsum(~splits) - 1)[nodes].reshape(-1, len(X)):
        total += forest.fractions[leaves]
    return total / len(forest.roots)


def _is_sound(forest: Forest, n_columns: int, k: int) -> bool:
    """Whether every walk stays inside the arrays and ends, at a set of probabilities."""
    kinds = "".join(part.dtype.kind if isinstance(part, np.ndarray) else "?" for part in forest)
    if kinds != "iiiff" or forest.roots.ndim != 1 or not forest.roots.size:
        return False
    roots, children, features, thresholds, fractions = forest
    n = features.size
    if (children.shape, features.shape, thresholds.shape) != ((n, 2), (n,), (n,)):
        return False
    splits = np.flatnonzero(children[:, 0] != LEAF)
    reached = np.sort(np.concatenate([roots, children[splits].ravel()]))
    return bool(
        np.array_equal(reached, np.arange(n))
        and (children[splits] > splits[:, None]).all()
        and ((features[splits] >= 0) & (features[splits] < n_columns)).all()
        and np.isfinite(thresholds).all()
        and fractions.shape == (n - len(splits), k)
        and (fractions >= 0).all()
        and np.allclose(fractions.sum(axis=1), 1)
    )
