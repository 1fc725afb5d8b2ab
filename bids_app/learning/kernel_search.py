"""Choose an SVM's kernel and C by cross-validation, with the answer of the exhaustive search.

Three things save work. Each problem starts from the solution of a neighbouring one. A larger C is
not solved when no dual has reached the smaller one. And a setting is dropped as soon as its errors
so far exceed the best setting's total, which is why the hardest folds are tried first.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bids_app.core.compiled import jit
from bids_app.learning.active_set import dot
from bids_app.learning.search import TIE
from bids_app.learning.smo import Kernel, class_pairs, solve

SEARCH_TOLERANCE = 1e-3  # the default of scikit-learn's SVC


class Trials(NamedTuple):
    """The inner splits. Each row that a split tests is one case."""

    y: np.ndarray  # (n,) coded labels
    weights: np.ndarray  # (splits, n) class weights; 0 outside the training rows
    rows: np.ndarray  # (cases,) the row of each case, split after split
    shares: np.ndarray  # (cases,) what a wrong answer costs
    edges: np.ndarray  # (splits + 1,) where each split's cases begin
    pairs: np.ndarray  # (pairs, 2)


class Choice(NamedTuple):
    """The winning setting, by position in its grids, and its out-of-fold results."""

    kernel: int
    C: int
    loss: float
    decisions: np.ndarray  # (cases, pairs)


def plan_trials(y: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> Trials:
    """From the (splits, n) arrays of `search.training_weights` and `search.score_shares`."""
    splits, rows = np.nonzero(shares)
    edges = np.searchsorted(splits, np.arange(len(shares) + 1))
    pairs = class_pairs(int(y.max()) + 1)
    return Trials(y, np.ascontiguousarray(weights), rows.copy(), shares[splits, rows], edges, pairs)


def search_kernels(kernels: Iterable[tuple[int, Kernel]], Cs: np.ndarray, trials: Trials) -> Choice:
    """The best of (rank, kernel) x ascending `Cs`. Ties go to the smallest C, then lowest rank.

    The order of `kernels` affects only the speed: similar ones should follow each other.
    """
    n_splits, n = trials.weights.shape
    warm = np.zeros((n_splits, len(Cs), trials.pairs.max() + 1, n))
    decisions = np.zeros((len(Cs), len(trials.rows), len(trials.pairs)))
    hardness = np.zeros(n_splits)
    best = Choice(0, 0, np.inf, decisions[0])
    for visit, (rank, kernel) in enumerate(kernels):
        allowed = np.full(len(Cs), best.loss - TIE)
        allowed[: best.C + (rank < best.kernel)] = best.loss + TIE
        order = np.argsort(-hardness, kind="stable")
        losses = _try_kernel(kernel, Cs, trials, order, allowed, warm, decisions, hardness)
        for c in np.flatnonzero(losses <= allowed).tolist():
            wins_tie = (c, rank) < (best.C, best.kernel)
            if losses[c] < best.loss + (TIE if wins_tie else -TIE):
                best = Choice(rank, c, float(losses[c]), decisions[c].copy())
    return best


@jit()
def _tally(decisions: np.ndarray, case: int, pairs: np.ndarray, scores: np.ndarray) -> int:
    """Each class's votes, plus under a third of a vote for confidence. Returns the winner."""
    winner = 0
    for label in range(len(scores)):
        votes, confidence = 0, 0.0
        for pair in range(len(pairs)):
            side = (pairs[pair, 1] == label) - (pairs[pair, 0] == label)
            votes += side == (1 if decisions[case, pair] > 0 else -1)
            confidence += side * decisions[case, pair]
        scores[label] = votes + confidence / (3 * (abs(confidence) + 1))
        winner = label if scores[label] > scores[winner] else winner
    return winner


@jit()
def class_scores(decisions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(n, k) from (n, pairs): `SVC`'s one-against-the-rest shape of one-against-one decisions."""
    scores = np.empty((len(decisions), pairs[-1, 1] + 1))
    for case in range(len(decisions)):
        _tally(decisions, case, pairs, scores[case])
    return scores


@jit()
def _solve_pair(
    kernel: Kernel,
    trials: Trials,
    split: int,
    pair: int,
    C: float,
    warm: np.ndarray,
    smaller: np.ndarray,
    ratio: float,
    decisions: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    first, second = trials.pairs[pair, 0], trials.pairs[pair, 1]
    y, n = trials.y, len(trials.y)
    known = False
    for row in range(n):
        side = (y[row] == second) - (y[row] == first)
        scratch[0, row] = side * C * trials.weights[split, row]
        scratch[1, row] = warm[first if side > 0 else second, row] * abs(side)
        known |= scratch[1, row] != 0
    if not known:
        for row in range(n):
            if scratch[0, row] != 0:
                scratch[1, row] = ratio * smaller[first if y[row] == second else second, row]
    intercept = solve(kernel, scratch[0], scratch[1], SEARCH_TOLERANCE)
    bounded = False
    for row in range(n):
        if scratch[0, row] != 0:
            warm[first if y[row] == second else second, row] = scratch[1, row]
            bounded |= abs(scratch[1, row]) > 0.999999 * abs(scratch[0, row])
    for case in range(trials.edges[split], trials.edges[split + 1]):
        decisions[case, pair] = intercept + dot(
            kernel.exact, trials.rows[case], scratch, np.intp(1), n
        )
    return bounded


@jit()
def _try_kernel(
    kernel: Kernel,
    Cs: np.ndarray,
    trials: Trials,
    order: np.ndarray,
    allowed: np.ndarray,
    warm: np.ndarray,
    decisions: np.ndarray,
    hardness: np.ndarray,
) -> np.ndarray:
    losses, scores = np.zeros(len(Cs)), np.empty(warm.shape[2])
    scratch, bounded = np.empty((2, len(trials.y))), np.empty(len(trials.pairs))
    for split in order:
        last = -1
        for c in range(len(Cs)):
            if losses[c] > allowed[c]:
                continue
            for pair in range(len(trials.pairs)):
                if last < 0 or bounded[pair]:
                    source = c if last < 0 else last
                    bounded[pair] = _solve_pair(
                        kernel,
                        trials,
                        split,
                        pair,
                        Cs[c],
                        warm[split, c],
                        warm[split, source],
                        Cs[c] / Cs[source],
                        decisions[c],
                        scratch,
                    )
                else:
                    for case in range(trials.edges[split], trials.edges[split + 1]):
                        decisions[c, case, pair] = decisions[last, case, pair]
            last, loss = c, 0.0
            for case in range(trials.edges[split], trials.edges[split + 1]):
                if _tally(decisions[c], case, trials.pairs, scores) != trials.y[trials.rows[case]]:
                    loss += trials.shares[case]
            losses[c] += loss
            hardness[split] += 0.05 * (loss - hardness[split])
    return losses
