"""LASSO paths of 100 lambdas, on which every tool meets the optimality conditions to 1e-4.

A peer starts at the loosest tolerance known to come close, and is tightened until it meets them;
the violation that it reaches is printed after its name. adelie needs NumPy 1, so it runs in a
separate process: set ADELIE_PYTHON to an interpreter that has it.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

import jaxdev as jd
from benchmarks.harness import (
    CORE_COUNT,
    MAX_REPEATED_SECONDS,
    MissingPeerError,
    Timing,
    register_job,
    run_benchmark,
    time_call,
    time_r_code,
)

TOL = 1e-4
GLMNET_DEFAULT_TOL = 1e-7
# A peer that cannot reach TOL because of rounding is timed at its last tolerance, in its favour.
MAX_TIGHTENING_STEPS = 3
# Near the saturated end, solutions that both meet the conditions differ by far more than TOL.
AGREEMENT_TOLERANCE = 5e-3
ADELIE_SCRIPT = """
import sys, time
import numpy as np
try:
    import adelie
except ImportError:
    sys.exit(9)
data, family, tol, cores = np.load("data.npz"), sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
X, y, lambdas, best = np.asfortranarray(data["X"]), data["y"], data["lambdas"], np.inf
for threads in [cores] if len(X) > X.shape[1] else {1, cores}:
    began = time.perf_counter()
    mean, scale = X.mean(0), X.std(0)
    state = adelie.grpnet(
        (X - mean) / scale, getattr(adelie.glm, family)(y), lmda_path=lambdas, tol=tol,
        irls_tol=tol, early_exit=False, progress_bar=False, n_threads=threads,
    )
    slopes = state.betas.toarray() / scale
    best = min(best, time.perf_counter() - began)
np.savez("answer.npz", seconds=best, coef=np.c_[state.intercepts - slopes @ mean, slopes])
"""
GLMNET_SCRIPT = """
    X <- lapply(seq_len(dim(X)[3]), function(i) t(X[, , i]))
    tight <- list(thresh = {tol}, maxit = 1e8)
    takes_control <- "control" %in% names(formals(glmnet))
    options <- c(list(family = "{family}"), if (takes_control) list(control = tight) else tight)
    run <- function(tool, i, ...) do.call(tool, c(
        list(quote(X[[i]]), quote(y[, i]), lambda = quote(lambdas[, i]), ...), options
    ), envir = environment())
    coefs <- function(fit) rbind(fit$a0, as.matrix(fit$beta))
    invisible(glmnet(matrix(rnorm(40), 20), rnorm(20)))
    # timed
    {timed_code}
"""


@dataclass
class Case:
    """Columns j and k have correlation `rho ** abs(j - k)`; at most 20 have an effect."""

    family: str
    n: int
    p: int
    member_count: int = 1
    rho: float = 0.5

    def __post_init__(self):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((self.member_count, self.n, self.p))
        for k in range(1, self.p):
            X[..., k] = self.rho * X[..., k - 1] + np.sqrt(1 - self.rho**2) * X[..., k]
        active_columns = np.linspace(0, self.p - 1, min(20, self.p // 5)).astype(int)
        eta = X[..., active_columns] @ np.resize([1.0, -1.0], len(active_columns))
        eta *= 2 / eta.std()
        is_gaussian = self.family == "gaussian"
        self.X = X
        self.y = (
            rng.normal(eta)
            if is_gaussian
            else 1.0 * (rng.random(eta.shape) < self.compute_mean(eta))
        )
        lambda_max = abs(
            self.compute_gradient((self.y - self.y.mean(1, keepdims=True))[:, None])
        ).max(2)
        self.lambdas = lambda_max * np.geomspace(1, 1e-2 if self.n < self.p else 1e-4, 100)

    def __str__(self):
        kind = {"gaussian": "Gaussian", "binomial": "logistic"}[self.family]
        return f"{kind}, {self.n:,} x {self.p:,}" + f", correlation {self.rho}" * (self.rho != 0.5)

    def compute_mean(self, eta):
        return eta if self.family == "gaussian" else special.expit(eta)

    def compute_gradient(self, residuals):
        centered = self.X - self.X.mean(1, keepdims=True)
        return residuals @ centered / centered.std(1, keepdims=True) / self.n

    def compute_violation(self, coef):
        """Return the largest violation of the optimality conditions, relative to lambda."""
        coef = coef.reshape(self.member_count, 100, -1)
        slopes = coef[..., 1:]
        residuals = self.y[:, None] - self.compute_mean(
            coef[..., :1] + slopes @ self.X.swapaxes(1, 2)
        )
        scaled_score = self.compute_gradient(residuals) / self.lambdas[..., None]
        return np.where(
            slopes != 0, abs(scaled_score - np.sign(slopes)), abs(scaled_score) - 1
        ).max()

    def make_model(self):
        member = 0 if self.member_count == 1 else slice(None)
        return jd.Model(self.X[member], self.y[member], self.family)

    def time_glmnet(self, tol, timed_code=None, **extra_arrays):
        timed_code = (
            timed_code
            or 'drop(sapply(seq_along(X), function(i) coefs(run(glmnet, i)), simplify = "array"))'
        )
        code = GLMNET_SCRIPT.format(tol=tol, family=self.family, timed_code=timed_code)
        arrays = {"X": self.X, "y": self.y, "lambdas": self.lambdas, **extra_arrays}
        return time_r_code(
            "glmnet", code, is_serial=self.member_count > 1 or bool(extra_arrays), **arrays
        )

    def time_scikit_learn(self, tol):
        from sklearn.linear_model import lasso_path

        X, y = self.X[0], self.y[0]

        def fit_path():
            mean, scale = X.mean(0), X.std(0)
            options = {"alphas": self.lambdas[0], "tol": tol, "max_iter": 10**6}
            slopes = lasso_path((X - mean) / scale, y - y.mean(), **options)[1].T / scale
            return np.c_[y.mean() - slopes @ mean, slopes]

        first_timing = time_call(fit_path, repeat_count=0)
        return first_timing if first_timing.seconds > MAX_REPEATED_SECONDS else time_call(fit_path)

    def time_adelie(self, tol):
        python = os.environ.get("ADELIE_PYTHON", sys.executable)
        with tempfile.TemporaryDirectory() as work_directory:
            np.savez(
                Path(work_directory, "data"), X=self.X[0], y=self.y[0], lambdas=self.lambdas[0]
            )
            command = [python, "-c", ADELIE_SCRIPT, self.family, str(tol), str(CORE_COUNT)]
            process = subprocess.run(
                command, cwd=work_directory, capture_output=True, text=True, check=False
            )
            if process.returncode:
                raise MissingPeerError if process.returncode == 9 else RuntimeError(process.stderr)
            with np.load(Path(work_directory, "answer.npz")) as archive:
                return Timing(float(archive["seconds"]), archive["coef"])


def calibrate_peer(case, name, peer, tol):
    """Return the peer's label and timer, at the first tolerance that meets the conditions."""
    try:
        timing = peer(tol)
        for _ in range(MAX_TIGHTENING_STEPS):
            if (violation := case.compute_violation(timing.answer)) <= TOL:
                break
            # The violation falls about as the root of the tolerance.
            tol *= np.clip(0.8 * (TOL / violation) ** 2, 1e-3, 0.5)
            timing = peer(tol)
    except (MissingPeerError, ImportError):
        return name, lambda: peer(tol)
    return f"{name} ({case.compute_violation(timing.answer):.0e})", lambda: timing


def benchmark_path(title, case, *, must=None, goal=None, **tolerances):
    timing = time_call(lambda: jd.lasso_path(case.make_model(), tol=TOL).coef)
    assert case.compute_violation(timing.answer) <= TOL * 1.001
    peers = dict(
        calibrate_peer(case, name.replace("_", "-"), getattr(case, f"time_{name}"), tol)
        for name, tol in tolerances.items()
    )
    return run_benchmark(
        f"{title}: {case}", timing, peers, must=must, goal=goal, tolerance=AGREEMENT_TOLERANCE
    )


def benchmark_defaults(case):
    """Time each tool at its default tolerance, and report violations instead of agreement."""
    timing = time_call(lambda: jd.lasso_path(case.make_model()).coef, repeat_count=1)
    title = f"LASSO defaults: {case}; our violation {case.compute_violation(timing.answer):.0e}"
    if case.member_count > 1:
        title = title.replace(": ", f": {case.member_count:,} paths, ")
    try:
        peer_timing = case.time_glmnet(GLMNET_DEFAULT_TOL)
    except MissingPeerError:
        return run_benchmark(
            title, timing, {"glmnet": lambda: case.time_glmnet(GLMNET_DEFAULT_TOL)}
        )
    # The previous row, which runs the same compiled code, reports the compile time.
    timing.first_call_seconds = np.nan
    peers = {f"glmnet ({case.compute_violation(peer_timing.answer):.0e})": lambda: peer_timing}
    return run_benchmark(title, timing, peers, tolerance=np.inf)


@register_job
def lasso_tall_gaussian():
    case = Case("gaussian", 10_000, 1_000)
    yield benchmark_path("LASSO path", case, must=1, goal=2, scikit_learn=1e-8, glmnet=4e-17)
    yield benchmark_defaults(case)


@register_job
def lasso_tall_logistic():
    case = Case("binomial", 10_000, 1_000)
    yield benchmark_path("LASSO path", case, must=2, goal=5, glmnet=4e-17, adelie=5e-16)
    yield benchmark_defaults(case)


@register_job
def lasso_wide():
    for family, glmnet, adelie in (("gaussian", 7e-14, 1e-13), ("binomial", 1e-12, 3e-12)):
        case = Case(family, 500, 10_000)
        yield benchmark_path("LASSO path", case, must=1.5, goal=5, glmnet=glmnet, adelie=adelie)
        yield benchmark_defaults(case)


@register_job
def lasso_batch():
    case = Case("gaussian", 100, 50, member_count=2_000)
    yield benchmark_path("2,000 LASSO paths", case, must=5, goal=25, glmnet=1e-17)
    yield benchmark_defaults(case)


def benchmark_cross_validation(case):
    """cv.glmnet's folds could run in parallel, so its time is divided by the number of cores."""
    folds = np.arange(case.n) % 10
    timing = time_call(lambda: jd.lasso_cv(case.make_model(), folds=folds, tol=TOL).mean)
    tolerances = []

    def time_path(tol):
        tolerances.append(tol)
        return case.time_glmnet(tol)

    name = "cv." + calibrate_peer(case, "glmnet", time_path, 5e-17)[0]
    timed_code = "run(cv.glmnet, 1, foldid = folds + 1)$cvm"
    peers = {name: lambda: case.time_glmnet(tolerances[-1], timed_code, folds=folds)}
    return run_benchmark(f"LASSO, 10 folds: {case}", timing, peers, must=2, goal=5)


@register_job
def lasso_cv():
    yield from (
        benchmark_cross_validation(Case(family, 2_000, 200)) for family in ("gaussian", "binomial")
    )


@register_job
def lasso_correlated():
    title = "LASSO path"
    yield benchmark_path(
        title, Case("gaussian", 2_000, 200, rho=0.9), scikit_learn=1e-8, glmnet=2e-17
    )
    yield benchmark_path(title, Case("binomial", 2_000, 200, rho=0.9), glmnet=2e-17, adelie=2e-16)
    yield benchmark_path(title, Case("gaussian", 500, 10_000, rho=0.9), glmnet=5e-14, adelie=5e-14)
