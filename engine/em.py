"""Gaussian mixtures by expectation-maximisation (Dempster, Laird and Rubin 1977).

An iteration is one scan, which sums each component's moments about its last mean. Nothing is kept
for a row. Starts are k-means solutions, each iterated on a sample; the likeliest goes on to all
the rows. Steps and stopping are scikit-learn's. Time is rows x k x features for each iteration,
and features times that with full covariance.

A tie goes to the first component.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from shoal.engine import gaussians
from shoal.engine.arrays import Floats
from shoal.engine.em_steps import DONE, FLAT, TOO_WIDE, Fitting, Rules, converge, maximise
from shoal.engine.errors import InputError
from shoal.engine.features import EARTH_RADIUS
from shoal.engine.gaussians import Moments
from shoal.engine.kmeans import Means, given_centres
from shoal.engine.lanes import WIDE, aligned
from shoal.engine.method import Method
from shoal.engine.models import Mixture, Model
from shoal.engine.nearest import padded
from shoal.engine.partitioners import GaussianMixture, KMeans
from shoal.engine.slabs import Slab, Slabs, add_in_order, check_range, stretch_rows
from shoal.engine.spill import rebatched
from shoal.engine.workspace import Workspace

_RESTART_WORK = 2e8  # rows x k x terms, for all restarts
_SHARED_BYTES = 8 << 20  # of rows and their shares, between the two steps
_GRAIN = 1 << 20  # terms that are worth a thread


def _no_moments(mixture: gaussians.Gaussians) -> Moments:
    return Moments(*map(np.zeros_like, (mixture.offsets, mixture.means, mixture.factors)))


@dataclass
class _Summer:
    workspace: Workspace
    terms: int
    kept: gaussians.Shares | None = None  # from step to step, since fresh memory is slow

    def __reduce__(self) -> tuple[Any, ...]:
        return _Summer, (self.workspace, self.terms)

    def sums(
        self, mixture: gaussians.Gaussians, is_hard: bool, slabs: Iterable[Slab]
    ) -> tuple[Moments, float]:
        """And the log-likelihood. Threads share the rows in E, and the components in M."""
        workspace, moments, (count, axes) = (
            self.workspace,
            _no_moments(mixture),
            mixture.means.shape,
        )
        stretch, likelihood = stretch_rows(axes), 0.0
        size = max(1, _SHARED_BYTES // (8 * (count + axes) * stretch)) * stretch

        def add(first: int, last: int, found: gaussians.Shares, weights: Floats) -> None:
            room = aligned(axes + 2, stretch)
            gaussians.add_moments(
                first, last, mixture.means, found, weights, is_hard, moments, room
            )

        for part in (part for slab in slabs for part in rebatched([slab], size)):
            found = self.kept
            if found is None or len(found.best) < len(part) or found.shares.shape[1] != count:
                found = self.kept = gaussians.room_for(len(part), count, axes)
            tiles, weights = -(-len(part) // WIDE), part.every_weight
            pieces = min(workspace.threads, 1 + len(part) * count * self.terms // _GRAIN)
            grains = -(-tiles // pieces), -(-count // pieces)
            workspace.split(gaussians.expect, tiles, grains[0], mixture, part.points, found)
            workspace.split(add, count, grains[1], found, padded(weights))
            likelihood = add_in_order(likelihood, found.likelihoods[: len(part)] * weights)
        return moments, likelihood


@dataclass
class Em(Method[GaussianMixture]):
    def draft(self, k: int) -> Model:
        asked, means = self.asked, self._means
        self._check_size(k)
        if asked.centres:
            return self._as_given(given_centres(self.task.space, asked.centres))
        sample = Slabs.of(self.task.workspace, means.sample)
        attempts = self.restarts(asked.n_init, sample.rows * k * self._terms, _RESTART_WORK)
        best, seen = None, set()
        for attempt in range(attempts):
            centres = (
                means.best_start(means.sample, k, 1, self.task.seed + (attempt << 32))
                if attempt
                else means.draft(k).centres
            )
            centres = np.unique(centres, axis=0)
            if centres.tobytes() not in seen:
                seen.add(centres.tobytes())
                found = self._iterate(sample, self._around(sample, centres))
                best = found if best is None or found[1] > best[1] else best
        assert best is not None
        return best[0]

    def finish(self, model: Model, k: int) -> Model:
        assert isinstance(model, Mixture)
        self._check_size(k)
        return self._iterate(self.rows, model)[0]

    def _iterate(self, rows: Slabs, model: Mixture) -> tuple[Mixture, float]:
        """The last model, and the mean log-likelihood of the one before."""
        model, iterations, before, likelihood = self._stepped(rows, model, self.asked.max_iter)
        converged = bool(abs(likelihood - before) < self.asked.tol)
        self.facts |= {"iterations": iterations, "converged": converged}
        return model, likelihood

    def _around(self, rows: Slabs, centres: Floats) -> Mixture:
        """The Gaussians of the rows that are nearest to each centre."""
        count, axes = centres.shape
        unit = np.tile(np.eye(axes) if self._is_full else np.ones((axes, 1)), (count, 1, 1))
        unit /= math.sqrt(rows.spread.variances.sum()) * 1e-6 or 1  # or the offsets hide the gaps
        return self._stepped(rows, self._mixture(np.ones(count), centres, unit), 1, is_hard=True)[0]

    def _as_given(self, centres: Floats) -> Mixture:
        asked, (count, axes) = self.asked, centres.shape
        if asked.weights_init and asked.precisions_init:
            model = self._mixture(np.empty(0), centres, np.empty(0))
        else:
            model = replace(self._around(self.rows, centres), centres=centres)
        if asked.weights_init:
            model.weights = np.array(asked.weights_init)
            if model.weights.shape != (count,) or model.weights.min() <= 0:
                raise InputError(f"weights_init must be {count} numbers above 0")
            model.weights /= model.weights.sum()
        if asked.precisions_init:
            shapes = {"full": (count, axes, axes), "diag": (count, axes), "spherical": (count,)}
            precisions, shape = np.array(asked.precisions_init), shapes[asked.covariance_type]
            try:
                if precisions.shape != shape or not (self._is_full or precisions.min() > 0):
                    raise np.linalg.LinAlgError
                model.factors = (
                    np.tril(np.linalg.inv(np.linalg.cholesky(np.linalg.inv(precisions))))
                    if self._is_full
                    else np.ones((count, axes, 1)) * np.sqrt(precisions).reshape(count, -1, 1)
                )
            except np.linalg.LinAlgError:
                raise InputError(
                    f"precisions_init must be positive definite, and of shape {shape}"
                ) from None
        return model

    def _stepped(
        self, rows: Slabs, start: Mixture, most: int, *, is_hard: bool = False
    ) -> tuple[Mixture, int, float, float]:
        """The last model, and what `em_steps.converge` tells. Rows worth no thread go to that."""
        model = self._mixture(start.weights, start.centres.copy(), start.factors.copy())
        mixture, (count, axes) = model.gaussians(), model.centres.shape
        fitting = Fitting(mixture, model.weights, _no_moments(mixture), model.factors[0].copy())
        floor = self.asked.reg_covar / (EARTH_RADIUS**2 if self.task.space.on_globe else 1)
        is_spherical = self.asked.covariance_type == "spherical"
        rules = Rules(float(floor + self.blur), is_spherical, most, float(self.asked.tol))
        if rows.rows * count * self._terms < _GRAIN:
            slab, room = rows.whole(), aligned(axes + 2, stretch_rows(axes))
            status, *told = converge(
                fitting, rules, slab.points, padded(slab.every_weight), is_hard,
                gaussians.room_for(len(slab), count, axes), room, rows.workspace.stop,
            )  # fmt: skip
            rows.workspace.check()
            rows.workspace.progress.advance(rows.rows * int(told[0]))
        else:
            status, *told = self._by_scans(rows, fitting, rules, is_hard)
        check_range(math.inf if status == TOO_WIDE else 0)
        if status == FLAT:
            raise InputError("a cluster has no spread in some direction; raise --reg-covar")
        return model, int(told[0]), told[1], told[2]

    def _by_scans(
        self, rows: Slabs, fitting: Fitting, rules: Rules, is_hard: bool
    ) -> tuple[int, int, float, float]:
        before = likelihood = -math.inf
        for steps in range(1, rules.iterations + 1):  # noqa: B007
            before, likelihood = likelihood, 0.0
            for moments, more in rows.by_runs(partial(self._summer.sums, fitting.mixture, is_hard)):
                for total, own in zip(fitting.moments, moments, strict=True):
                    total += own
                likelihood += more
            rows.workspace.progress.advance(rows.rows)
            likelihood /= fitting.moments.weights.sum()
            status = maximise(fitting, rules)
            if status != DONE or abs(likelihood - before) < rules.tolerance:
                break
        return status, steps, before, likelihood

    def _mixture(self, weights: Floats, means: Floats, factors: Floats) -> Mixture:
        count, axes = means.shape
        spreads = {"full": axes * (axes + 1) // 2, "diag": axes, "spherical": 1}
        return Mixture(
            means, weights=weights / weights.sum(), factors=factors, barred=np.zeros(count),
            parameters=count * (1 + axes + spreads[self.asked.covariance_type]) - 1,
        )  # fmt: skip

    def _check_size(self, k: int) -> None:
        drafted = sum(range(self.asked.counts.start, k))
        if self._is_full and not self.task.workspace.affords(
            (96 * k + 8 * drafted) * self.rows.axes**2
        ):
            raise InputError(
                f"{k} full covariances of {self.rows.axes:,} features do not fit in memory; "
                "use --covariance-type diag, or raise --memory"
            )

    @cached_property
    def _summer(self) -> _Summer:
        return _Summer(self.task.workspace, self._terms)

    @cached_property
    def _means(self) -> Means:
        asked = KMeans(n_clusters=self.asked.counts[-1], init=self.asked.init, n_init=4)
        return Means(self.task, asked, self.rows)

    @property
    def _is_full(self) -> bool:
        return self.asked.covariance_type == "full"

    @property
    def _terms(self) -> int:
        """The work for one row and one component."""
        return 32 + self.rows.axes * (self.rows.axes if self._is_full else 3)
