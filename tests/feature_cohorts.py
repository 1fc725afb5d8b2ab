"""Simulated feature tables whose best possible classifier is known.

A person is their class's pattern times a severity, plus Gaussian noise with one factor common to
all modalities, one per modality and one per region. `World.posterior` is Bayes' rule.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

# name: (regions, columns in a region). Shape's regions are voxel blocks.
LAYOUT = {"volumes": (20, 1), "diffusion": (11, 4), "pet": (8, 2), "spect": (5, 2), "shape": (7, 0)}
SEVERITIES = np.array([0.7, 1.0, 1.3])


@dataclass
class Sample:
    """`raw` is what the world drew; `X` is what a learner gets."""

    raw: np.ndarray
    X: np.ndarray
    y: np.ndarray


class World:
    """`signal` maps each modality present to the Mahalanobis distance between typical classes.

    A class changes `affected` regions of each modality (None: all). With `healthy`, class 0 is
    also that far from all the others in PET and SPECT, as controls are from patients.
    """

    def __init__(self, signal, classes=3, *, affected=2, healthy=0.0, voxels=120, seed=0):
        rng = np.random.default_rng(seed)
        self.names, self.classes = list(signal), classes
        widths = [LAYOUT[name][1] or voxels for name in signal for _ in range(LAYOUT[name][0])]
        self.modalities = np.repeat(np.arange(len(signal)), [LAYOUT[name][0] for name in signal])
        self.rotated = np.array([self.names[m] == "shape" for m in self.modalities])
        self.groups = np.repeat(np.arange(len(widths)), widths)
        self.modality = self.modalities[self.groups]
        self._draw_noise(rng)
        self.means = np.zeros((classes, len(self.groups)))
        for m, name in enumerate(signal):
            self.means += signal[name] * self._patterns(rng, m, affected)
            if name in ("pet", "spect"):
                self.means[1:] -= healthy * self._patterns(rng, m, None)[0] * 2**0.5
        voxel = self.rotated[self.groups]
        self.units = np.where(voxel, 1.0, 10 ** rng.uniform(-4, 3, len(voxel)))

    def _draw_noise(self, rng):
        p = len(self.groups)
        rank = np.arange(p) - np.searchsorted(self.groups, self.groups)
        voxel = self.rotated[self.groups]
        self.spread = np.where(voxel, (1 + rank / 4) ** -0.5, rng.uniform(0.5, 0.8, p))
        sets = [np.ones(p) * 0.5, *(self.modality == m for m in range(len(self.names)))]
        sets += [0.7 * (self.groups == b) for b in range(len(self.modalities))]
        size = np.where(voxel, 0.3 * self.spread * rng.normal(size=(len(sets), p)), 0.0)
        self.factors = (np.array(sets) * (size + ~voxel * rng.uniform(0.4, 0.9, size.shape))).T

    def _patterns(self, rng, m, affected):
        """(classes, columns) shifts in one modality, a root-mean-square distance of 1 apart."""
        blocks = np.flatnonzero(self.modalities == m)
        shifts = np.zeros((self.classes, len(self.groups)))
        for shift in shifts:
            hit = np.isin(self.groups, rng.permutation(blocks)[:affected])
            shift[hit] = rng.normal(-0.7, 0.7, hit.sum()) * self.spread[hit] ** 2
        shifts -= shifts.mean(axis=0)
        squares = (shifts * self._solve(shifts, self.modality == m)).sum()
        return shifts / np.sqrt(2 * squares / (self.classes - 1))

    def _solve(self, rows, seen):
        """Rows times the inverse covariance of the `seen` columns, by Woodbury's identity."""
        precision = seen / self.spread**2
        scaled = self.factors * precision[:, None]
        core = np.eye(scaled.shape[1]) + self.factors.T @ scaled
        return rows * precision - np.linalg.solve(core, (rows @ scaled).T).T @ scaled.T

    def draw(self, n, rng, *, absent=0.0, cells=0.0, shares=None):
        """(raw, y). A modality is `absent`, and a regional cell empty, with these chances."""
        edges = np.cumsum(shares or [1] * self.classes)
        y = rng.permutation(np.searchsorted(edges / edges[-1], (np.arange(n) + 0.5) / n))
        raw = self.means[y] * rng.choice(SEVERITIES, (n, 1))
        raw += rng.normal(size=raw.shape) * self.spread
        raw += rng.normal(size=(n, self.factors.shape[1])) @ self.factors.T
        lacks = rng.random((n, len(self.names))) < absent
        lacks[lacks.all(axis=1), 0] = False
        empty = (rng.random(raw.shape) < cells) & ~self.rotated[self.groups]
        raw[lacks[:, self.modality] | empty] = np.nan
        return raw, y

    def posterior(self, raw):
        """The true class probabilities under equal priors, given the cells that are present."""
        centres = (self.means[:, None] * SEVERITIES[:, None]).reshape(-1, raw.shape[1])
        scores = np.empty((len(raw), len(centres)))
        patterns = {}
        for i, seen in enumerate(~np.isnan(raw)):
            patterns.setdefault(seen.tobytes(), (seen, []))[1].append(i)
        for seen, rows in patterns.values():
            weights = self._solve(centres, seen)
            scores[rows] = np.nan_to_num(raw[rows]) @ weights.T - (centres * weights).sum(1) / 2
        return softmax(logsumexp(scores.reshape(len(raw), self.classes, -1), axis=2), axis=1)

    def cohort(self, n, fresh, seed=0, *, shares=None, **gaps):
        """(training Sample, fresh Sample, MultimodalClassifier's layout parameters)."""
        rng = np.random.default_rng(seed)
        (old, y), (new, truth) = (
            self.draw(n, rng, shares=shares, **gaps),
            self.draw(fresh, rng, **gaps),
        )
        blocks = []
        for b, rotated in enumerate(self.rotated):
            own = self.groups == b
            both = np.vstack([old[:, own], new[:, own]])
            blocks.append(coordinates(both, n) if rotated else (both + 10) * self.units[own])
        X = np.hstack(blocks)
        layout = {
            "groups": np.repeat(np.arange(len(blocks)), [b.shape[1] for b in blocks]).tolist(),
            "modalities": self.modalities.tolist(),
            "rotated": self.rotated.tolist(),
        }
        return Sample(old, X[:n], y), Sample(new, X[n:], truth), layout


def coordinates(voxels, n):
    """Coordinates in the span of the first n rows, then the norm of what lies outside it."""
    known = voxels[:n][~np.isnan(voxels[:n, 0])]
    inside = voxels @ np.linalg.qr(known.T)[0]
    outside = np.sqrt(np.maximum((voxels**2).sum(axis=1) - (inside**2).sum(axis=1), 0))
    outside[:n] *= 0
    return np.column_stack([inside, outside])


def balanced(hits, y):
    """The mean over classes of the mean within each."""
    return float(np.mean(np.bincount(y, hits) / np.bincount(y)))


def calibration_error(probabilities, y):
    """The mean gap between the top probability and how often it is right, over ten bins."""
    confidence = probabilities.max(axis=1)
    gaps = confidence - (probabilities.argmax(axis=1) == y)
    return np.abs(np.bincount(np.minimum(confidence * 10, 9).astype(int), gaps)).sum() / len(y)


def optimal_set_size(posterior, y, coverage=0.9):
    """The mean size of the smallest sets that cover each class, an empty one counting as 1."""
    limits = [np.quantile(posterior[y == c, c], 1 - coverage) for c in range(posterior.shape[1])]
    return np.maximum((posterior >= limits).sum(axis=1), 1).mean()
