"""The SVM's dual problem, for any kernel and any number of rows.

    maximise   y @ duals - duals @ kernel @ duals / 2
    such that  duals.sum() = 0, and each dual lies between 0 and its limit

A row's limit is its label (+1 or -1) times its C, or 0 to leave it out, so one kernel serves every
fold and every pair of classes. The decision is `kernel @ duals + intercept`.

Sequential minimal optimisation, with LIBSVM's second-order choice of pair, steers by a float32
copy of the kernel. The duals stay float64, the float64 kernel confirms the answer whenever
rounding could matter, and a Newton step takes over when the pairs crawl.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from bids_app.core.compiled import jit
from bids_app.learning.active_set import newton_step
from bids_app.learning.lanes import WIDTH, larger, largest, load, padded, spread, store, tag, tagged

TOLERANCE = 1e-6  # the violation of optimality left in a model, in units of the margin
MOST_ROUNDS = 20_000
AT_BOUND = 1e-11  # of a limit: what rounding leaves when two duals reach their bounds together
BARRED = np.float32(-1e30)
# Rows of the float32 workspace. RISE and FALL are 0 where a dual can, and BARRED where it cannot.
RESIDUAL, DIAGONAL, RISE, FALL = range(4)


class Kernel(NamedTuple):
    """A kernel in both precisions, each (n, padded(n))."""

    exact: np.ndarray
    coarse: np.ndarray


def prepare(gram: np.ndarray) -> Kernel:
    """A symmetric positive semi-definite (n, n) matrix, as the solver takes it."""
    if not np.abs(gram).max() < 1e25:
        raise ValueError("The kernel has missing or enormous values: standardise the features.")
    kernel = empty_kernel(len(gram))
    kernel.exact[:, : len(gram)] = kernel.coarse[:, : len(gram)] = gram
    return kernel


def empty_kernel(n: int) -> Kernel:
    """Zeros whose rows start on cache lines: a load that straddles two costs double."""

    def zeros(dtype: type) -> np.ndarray:
        memory: np.ndarray = np.zeros(n * padded(n) + WIDTH, dtype)
        start = -memory.ctypes.data % 64 // memory.itemsize
        return memory[start : start + n * padded(n)].reshape(n, -1)

    return Kernel(zeros(np.float64), zeros(np.float32))


@jit()
def _mark(work: np.ndarray, row: int, dual: float, limit: float) -> None:
    """Record which ways a dual can move."""
    high, low, slack = limit * (limit > 0), limit * (limit < 0), AT_BOUND * abs(limit)
    work[RISE, row] = BARRED * np.float32(high - dual <= slack)
    work[FALL, row] = BARRED * np.float32(dual - low <= slack)


@jit()
def _refresh(
    exact: np.ndarray,
    limits: np.ndarray,
    duals: np.ndarray,
    starts: np.ndarray,
    residual: np.ndarray,
    work: np.ndarray,
) -> float:
    """Work out `residual[0] = y - kernel @ duals` afresh, less a level that is returned."""
    for row in range(len(limits)):
        residual[0, row] = 1.0 if limits[row] > 0 else -1.0
        _mark(work, row, duals[row], limits[row])
    anchor = 0
    for row in range(len(limits)):
        if duals[row] != 0:
            dual = spread(duals[row])
            for at in starts:
                store(residual, 0, at, load(residual, 0, at) - dual * load(exact, row, at))
            anchor = row if work[RISE, row] == work[FALL, row] else anchor
    level = residual[0, anchor]
    for row in range(len(limits)):
        residual[0, row] -= level
        work[RESIDUAL, row] = residual[0, row]
    return level


@jit()
def _pairwise_steps(
    coarse: np.ndarray,
    limits: np.ndarray,
    duals: np.ndarray,
    starts: np.ndarray,
    work: np.ndarray,
    tolerance: float,
    most: int,
) -> tuple[int, float]:
    """Take up to `most` steps. Returns their number, and a bound on the residual's drift."""
    mask = WIDTH - 1
    while mask < len(limits):
        mask = 2 * mask + 1
    zero, barred = spread(np.float32(0)), spread(BARRED + BARRED)
    i, j, step, level, drift = 0, 0, 0.0, np.float32(0), 0.0
    for taken in range(most):
        # Apply the last step, and find the dual that most wants to rise.
        highest, lowest = barred, barred
        for at in starts:
            change = spread(np.float32(step)) * (load(coarse, i, at) - load(coarse, j, at))
            residual = load(work, RESIDUAL, at) - change
            store(work, RESIDUAL, at, residual)
            rising = residual - spread(level) + load(work, RISE, at)
            highest = larger(highest, tagged(rising, at, mask))
            lowest = larger(lowest, load(work, FALL, at) - residual)
        i = tag(largest(highest), mask)
        if not largest(highest) + level + largest(lowest) > tolerance:
            return taken, drift
        # Pair it with the one whose fall gains the most.
        level, own = work[RESIDUAL, i], work[DIAGONAL, i]
        least = np.float32(1e-6) * own + np.float32(1e-12)
        best = barred
        for at in starts:
            gap = larger(spread(level) - load(work, RESIDUAL, at) + load(work, FALL, at), zero)
            shared = load(coarse, i, at)
            curvature = spread(own) + load(work, DIAGONAL, at) - (shared + shared)
            best = larger(best, tagged(gap * gap / larger(curvature, spread(least)), at, mask))
        j = tag(largest(best), mask)
        bend = own + work[DIAGONAL, j] - (coarse[i, j] + coarse[i, j])
        step = np.float64((level - work[RESIDUAL, j]) / (bend if bend > least else least))
        room_i = limits[i] * (limits[i] > 0) - duals[i]
        room_j = duals[j] - limits[j] * (limits[j] < 0)
        room = room_i if room_i < room_j else room_j
        step = step if step < room else room
        duals[i] += step
        duals[j] -= step
        _mark(work, i, duals[i], limits[i])
        _mark(work, j, duals[j], limits[j])
        drift += 6e-8 * (step * (own + work[DIAGONAL, j]) + abs(level))
    return most, np.inf


@jit()
def _intercept(work: np.ndarray) -> float:
    """The mean residual of the free duals or, with none, the middle of the optimal range."""
    total, free, low, high = 0.0, 0, -np.inf, np.inf
    for row in range(work.shape[1]):
        residual, rises, falls = work[RESIDUAL, row], work[RISE, row] == 0, work[FALL, row] == 0
        total += residual * (rises & falls)
        free += rises & falls
        low = residual if rises & (residual > low) else low
        high = residual if falls & (residual < high) else high
    if free:
        return total / free
    return low if high == np.inf else high if low == -np.inf else (low + high) / 2


@jit()
def solve(kernel: Kernel, limits: np.ndarray, duals: np.ndarray, tolerance: float) -> float:
    """Improve feasible `duals` (n,) in place, from zeros or a warm start. Returns the intercept.

    Rows in play are visited `WIDTH` at a time, so it is fastest when they lie together.
    """
    n, width = kernel.exact.shape
    work, residual = np.empty((4, width), np.float32), np.empty((1, width))
    starts, free = np.empty(width // WIDTH, np.intp), np.empty(n, np.intp)
    n_starts = 0
    for row in range(width):
        work[RISE, row] = work[FALL, row] = BARRED
        work[RESIDUAL, row] = residual[0, row] = 0.0
        work[DIAGONAL, row] = kernel.coarse[row, row] if row < n else 0.0
        if row < n and limits[row] != 0 and (n_starts == 0 or row >= starts[n_starts - 1] + WIDTH):
            starts[n_starts] = row - row % WIDTH
            n_starts += 1
    if n_starts == 0:
        return 0.0
    starts = starts[:n_starts]
    most, spent, newton_due = 2 * WIDTH * n_starts, 0.0, False
    for _ in range(MOST_ROUNDS):
        level = _refresh(kernel.exact, limits, duals, starts, residual, work)
        if newton_due:
            n_free = 0
            for row in range(n):
                free[n_free] = row
                n_free += work[RISE, row] == 0 and work[FALL, row] == 0
            if spent > n_free * n_free * (8 + n_free / 10):  # about its cost in nanoseconds
                newton_step(kernel.exact, limits, duals, residual[0], free[:n_free])
                spent, newton_due = 0.0, False
                continue
        taken, drift = _pairwise_steps(kernel.coarse, limits, duals, starts, work, tolerance, most)
        if drift < tolerance / 4:
            return level + _intercept(work)
        spent += taken * (30 + 3 * n_starts)
        newton_due = taken == most
    raise ValueError("The SVM did not converge: standardise the features, or use a smaller C.")


def class_pairs(n_classes: int) -> np.ndarray:
    """(n_pairs, 2): (0, 1), (0, 2), ... (1, 2), ... A positive decision favours the second."""
    return np.array(list(combinations(range(n_classes), 2)), dtype=np.intp).reshape(-1, 2)


def solve_pairs(gram: np.ndarray, y: np.ndarray, C: float | np.ndarray) -> tuple[np.ndarray, ...]:
    """One-against-one duals (n_pairs, n) and intercepts (n_pairs,). `C` may be one for each row."""
    bounds = np.broadcast_to(np.asarray(C, dtype=np.float64), y.shape)
    if gram.shape != (len(y), len(y)) or not 0 <= bounds.min() <= bounds.max() < np.inf:
        raise ValueError("The kernel needs a row and a column for each label, and C be positive.")
    pairs = class_pairs(int(y.max()) + 1)
    duals, intercepts = np.zeros((len(pairs), len(y))), np.zeros(len(pairs))
    for pair, (first, second) in enumerate(pairs):
        rows = np.flatnonzero((y == first) | (y == second))
        if not rows.size:
            continue
        # Centring changes no dual, and keeps a large mean out of float32.
        block = np.asarray(gram[rows][:, rows], dtype=np.float64)
        means = block.mean(axis=0)
        kernel = prepare(block - means - means[:, None] + means.mean())
        limits, found = np.where(y[rows] == second, 1, -1) * bounds[rows], np.zeros(len(rows))
        intercepts[pair] = solve(kernel, limits, found, TOLERANCE) - means @ found
        duals[pair, rows] = found
    return duals, intercepts


def pairwise_duals(gram: np.ndarray, y: np.ndarray, C: float | np.ndarray) -> np.ndarray:
    """(n_pairs, n) signed duals for `y` coded 0..k-1. With a linear kernel, `duals @ X` is w."""
    return solve_pairs(gram, y, C)[0]
