"""One-against-one voting. Decisions come in the order of `class_pairs`."""

from functools import cache
from itertools import combinations

import numpy as np

from bids_app.core.compiled import jit
from bids_app.learning.lanes import inner


@cache
def class_pairs(n_classes: int) -> np.ndarray:
    """(pairs, 2): (0, 1), (0, 2), ... (1, 2), ... A positive decision favours the second."""
    pairs = np.array(list(combinations(range(n_classes), 2)), dtype=np.intp).reshape(-1, 2)
    pairs.flags.writeable = False
    return pairs


def class_scores(decisions: np.ndarray, n_classes: int) -> np.ndarray:
    """(n, k) from (n, pairs): 0 and the margin for two classes, or else `SVC`'s votes."""
    if decisions.shape[1:] != (n_classes * (n_classes - 1) // 2,):
        raise ValueError("The model does not have one decision for each pair of classes.")
    if n_classes == 2:
        return decisions * [0.0, 1.0]
    scores = np.empty((len(decisions), n_classes))
    _fill_scores(np.ascontiguousarray(decisions, np.float64), np.zeros(decisions.shape[1]), scores)
    return scores


@inner(forceinline=True)
def _score(decisions: np.ndarray, doubts: np.ndarray, k: int, label: int, lean: float) -> float:
    """A class's votes, plus under a third of a vote for confidence, with `lean * doubts` added."""
    votes, confidence = 0, 0.0
    for other in range(label):
        pair = other * (2 * k - other - 3) // 2 + label - 1
        margin = lean * doubts[pair] + decisions[pair]
        votes, confidence = votes + (margin > 0), confidence + margin
    for other in range(label + 1, k):
        pair = label * (2 * k - label - 3) // 2 + other - 1
        margin = lean * doubts[pair] - decisions[pair]
        votes, confidence = votes + (margin >= 0), confidence + margin
    return votes + confidence / (3 * (abs(confidence) + 1))


@jit(_nrt=False)
def _fill_scores(decisions: np.ndarray, doubts: np.ndarray, scores: np.ndarray) -> None:
    n, k = scores.shape
    for case in range(n):
        for label in range(k):
            scores[case, label] = _score(decisions[case], doubts, k, label, 0.0)


@inner()
def wins(decisions: np.ndarray, doubts: np.ndarray, k: int, label: int, lean: float) -> bool:
    """Whether `label` is predicted: as things stand (`lean` 0), at best (1) or at worst (-1)."""
    if k == 2:
        return (decisions[0] + (2 * label - 1) * lean * doubts[0] > 0) == (label == 1)
    own = _score(decisions, doubts, k, label, lean)
    if own > k - 1.5:  # every vote
        return True
    for other in range(k):
        if other != label:
            rival = _score(decisions, doubts, k, other, -lean)
            if not (rival < own or (rival == own and other > label)):
                return False
    return True
