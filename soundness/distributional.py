"""Hard censored and location-scale problems, checked with SciPy's densities and optimisers.

Each problem has 8 to 40 rows, two numeric columns in any units and a small group. The group shifts
the location, and in the cases named `:scale` it has its own scale too.
"""

import argparse
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import jaxdev as jd
from soundness.arithmetic import Array
from soundness.verdicts import Verdict

_MAX_ROW_COUNT, _RESTART_COUNT = 40, 4
_MAX_GAIN, _MAX_LIMIT_GAIN, _MAX_GLOBAL_GAIN = 1e-6, 1e-4, 1e-3
_ERRORS = {
    "gaussian": stats.norm,
    "lognormal": stats.norm,
    "weibull": stats.gumbel_l,
    "loglogistic": stats.logistic,
}
CASE_NAMES = [name + suffix for name in _ERRORS for suffix in ("", ":scale")]


class Problem(NamedTuple):
    """One member's rows. `response` is on the scale of the predictor."""

    family: str
    design: Array
    scale_design: Array
    response: Array
    censored: Array

    def compute_loglik(self, point: Array) -> float:
        size = self.design.shape[1]
        log_scale = self.scale_design @ point[size:]
        z = (self.response - self.design @ point[:size]) * np.exp(-log_scale)
        if self.family == "weibull":
            density, lower, upper = z - np.exp(z), np.log(-np.expm1(-np.exp(z))), -np.exp(z)
        elif self.family == "loglogistic":
            lower, upper = special.log_expit(z), special.log_expit(-z)
            density = lower + upper
        else:
            density = -(z * z + np.log(2 * np.pi)) / 2
            lower, upper = special.log_ndtr(z), special.log_ndtr(-z)
        density -= log_scale + self.response * (self.family != "gaussian")
        terms = np.where(self.censored == 0, density, np.where(self.censored > 0, upper, lower))
        return float(np.nan_to_num(terms.sum(), nan=-1e300, neginf=-1e300))

    def maximize_loglik(self, point: Array, displacement: Array) -> float:
        """The maximum from `point` plus `displacement`, in units of the response's spread."""
        size = self.design.shape[1]
        units = np.eye(len(point))
        units[:size, :size] = np.linalg.inv(np.linalg.qr(self.design, "r")) * self.response.std()
        result = optimize.minimize(
            lambda at: -self.compute_loglik(point + units @ at), displacement
        )
        return float(-result.fun)

    def has_diverging_location(self) -> bool:
        """Whether some change of the coefficients moves only censored rows, and each one inward."""
        design, is_observed = np.linalg.qr(self.design)[0], self.censored == 0
        signed = (self.censored[:, None] * design)[~is_observed]
        equalities = design[is_observed], np.zeros(is_observed.sum())
        result = optimize.linprog(
            -signed.sum(0), -signed, np.zeros(len(signed)), *equalities, (-1, 1)
        )
        return bool(result.fun < -1e-7)

    def list_scale_groups(self) -> list[Array]:
        return [self.scale_design[:, -1] == value for value in np.unique(self.scale_design[:, -1])]

    def can_fit_exactly(self, group: Array) -> bool:
        """Whether some predictor equals the group's observed responses, and obeys its bounds."""
        design = np.linalg.qr(self.design)[0]
        response = (self.response - self.response.mean()) / self.response.std()
        is_observed, is_bound = group & (self.censored == 0), group & (self.censored != 0)
        signs = -self.censored[is_bound]
        inequalities = signs[:, None] * design[is_bound], signs * response[is_bound]
        equalities = design[is_observed], response[is_observed]
        costs = np.zeros(design.shape[1])
        return bool(optimize.linprog(costs, *inequalities, *equalities, (None, None)).status == 0)


def generate_problems(name: str, count: int, seed: int) -> tuple[jd.Model, list[Problem]]:
    """A batch, and its members as the checker takes them."""
    rng, (family, _, has_scale) = np.random.default_rng(seed), name.partition(":")
    shape, positions = (count, _MAX_ROW_COUNT), np.arange(_MAX_ROW_COUNT)
    is_present = positions < rng.integers(8, _MAX_ROW_COUNT + 1, (count, 1))
    group = 1.0 * (positions < rng.integers(1, 8, (count, 1)))
    X = np.dstack([rng.standard_t(4, (*shape, 2)), group])
    scale = np.exp(rng.uniform(-4, 1, (count, 1)) + group * rng.normal(size=(count, 1)))
    noise = _ERRORS[family].rvs(size=shape, random_state=rng)
    response = (X * rng.normal(size=(count, 1, 3))).sum(-1) + scale * noise
    # A third of the members have no censoring, and a third have it on both sides.
    rates = rng.uniform(size=(count, 1)) * (rng.uniform(size=(count, 1)) < 2 / 3)
    is_mixed = (rng.uniform(size=(count, 1)) < 0.5) & (rng.uniform(size=shape) < 0.5)
    censored = (rng.uniform(size=shape) < rates) * np.where(is_mixed, -1.0, 1.0)
    response -= censored * scale * rng.normal(0.5, 1.0, shape)
    unit = 10.0 ** rng.uniform(-8, 8, (count, 1))
    response = response * unit if family == "gaussian" else response + np.log(unit)
    X[..., :2] = (X[..., :2] + [0, 100]) * 10.0 ** rng.uniform(-4, 4, (count, 1, 2))
    y, designs = response if family == "gaussian" else np.exp(response), {"scale": X[..., 2:]}
    options = {
        "frequency": is_present,
        "censored": censored,
        "designs": designs if has_scale else {},
    }
    design = np.dstack([np.ones(shape), X])
    arrays = design, design[..., [0, 3] if has_scale else [0]], response, censored
    problems = [Problem(family, *(a[k, is_present[k]] for a in arrays)) for k in range(count)]
    return jd.Model(X, y, family, **options), problems


def check_fit(problem: Problem, fit: jd.Fit, rng: np.random.Generator) -> Verdict:
    """The verdict on one member."""
    if fit.status not in (jd.Status.CONVERGED, jd.Status.SEPARATED):
        is_invalid = fit.status is jd.Status.INVALID_DATA
        return Verdict.FALSE_INVALID if is_invalid else Verdict.NOT_CONVERGED
    groups, is_observed = problem.list_scale_groups(), problem.censored == 0
    is_unbounded = any(
        (group & is_observed).any() and problem.can_fit_exactly(group) for group in groups
    )
    if fit.loglik == np.inf:
        return Verdict.SEPARATED if is_unbounded else Verdict.FALSE_SEPARATION
    point = np.append(fit.coef, np.log(list(fit.aux.values())))
    if not abs(problem.compute_loglik(point) - fit.loglik) < _MAX_GAIN:
        return Verdict.WRONG_LOGLIK
    gain = problem.maximize_loglik(point, 0 * point) - fit.loglik
    if fit.status is jd.Status.SEPARATED:
        has_censored_group = any(not (group & is_observed).any() for group in groups)
        if not (has_censored_group or is_unbounded or problem.has_diverging_location()):
            return Verdict.FALSE_SEPARATION
        return Verdict.NOT_LIMIT if is_unbounded or gain > _MAX_LIMIT_GAIN else Verdict.SEPARATED
    if is_unbounded or problem.has_diverging_location():
        return Verdict.MISSED_SEPARATION
    if gain > _MAX_GAIN:
        return Verdict.NOT_MAXIMUM
    displacements = rng.normal(size=(_RESTART_COUNT * (len(groups) > 1), len(point)))
    best = max((problem.maximize_loglik(point, step) for step in displacements), default=-np.inf)
    return Verdict.LOCAL_MAXIMUM if best > fit.loglik + _MAX_GLOBAL_GAIN else Verdict.OPTIMAL


def run_case(name: str, count: int, seed: int) -> list[Verdict]:
    """The verdict on each member of one batch."""
    (model, problems), rng = generate_problems(name, count, seed), np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [check_fit(*pair, rng) for pair in zip(problems, jd.fit(model), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m soundness.distributional", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=500, help="for each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=CASE_NAMES, choices=CASE_NAMES)
    options, has_wrong = parser.parse_args(), False
    for name in options.only:
        verdicts = run_case(name, options.count, options.seed)
        wrong = [index for index, verdict in enumerate(verdicts) if verdict.is_wrong]
        counts = ", ".join(f"{n} {verdict.value}" for verdict, n in Counter(verdicts).items())
        print(f"{name:20}{counts}" + f" {wrong[:8]}" * bool(wrong), flush=True)
        has_wrong |= bool(wrong)
    sys.exit(has_wrong)


if __name__ == "__main__":
    main()
