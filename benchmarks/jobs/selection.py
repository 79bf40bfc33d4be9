"""Stepwise and best-subset selection. The answer that must agree is the set of selected terms."""

import numpy as np
from scipy import special

import jaxdev as jd
from benchmarks.harness import Timing, register_job, run_benchmark, time_call, time_r_code


def simulate_data(batch_shape, n, p, family="gaussian"):
    """Columns with correlation 0.3, of which every third has an effect, from large to small."""
    rng = np.random.default_rng(0)
    X = 0.84 * rng.standard_normal((*batch_shape, n, p)) + 0.55 * rng.standard_normal(
        (*batch_shape, n, 1)
    )
    index = np.arange(p)
    eta = X @ ((index % 3 == 0) * (-1.0) ** index * 6 / np.sqrt(n) * (1 - index / p))
    if family == "binomial":
        return X, (rng.random(eta.shape) < special.expit(2 * eta)).astype(float)
    return X, eta + rng.standard_normal(eta.shape)


def convert_to_r_layout(X, Y):
    return {"X": np.swapaxes(X.reshape(-1, *X.shape[-2:]), 1, 2), "Y": Y.reshape(-1, Y.shape[-1])}


def time_r_step(X, Y, fit, fraction=1):
    """Time R's `step` on the first `fraction` of the data sets, with its time scaled up to all."""
    arrays = {name: a[: round(fraction * len(a))] for name, a in convert_to_r_layout(X, Y).items()}
    code = f"""
        frames <- lapply(seq_len(ncol(Y)), function(i) data.frame(X[, , i], y = Y[, i]))
        # timed
        drop(sapply(frames, function(frame) {{
            result <- step({fit}, direction = "both", trace = 0)
            head(names(frame), -1) %in% labels(terms(result))
        }}))
    """
    result = time_r_code("stats", code, is_serial=Y.ndim > 1, repeat_count=1, **arrays)
    return Timing(result.seconds / fraction, result.answer)


def time_leaps(X, Y):
    """Time the matrix interface, with AIC computed from the residual sums of squares."""
    code = """
        n <- nrow(Y); p <- dim(X)[2]
        designs <- lapply(seq_len(ncol(Y)), function(i) X[, , i])
        # timed
        drop(sapply(seq_len(ncol(Y)), function(i) {
            result <- regsubsets(designs[[i]], Y[, i], nvmax = p, really.big = TRUE)
            size <- which.min(n * log(result$ress[, 1]) + 2 * seq_len(p + 1))
            (1 + seq_len(p)) %in% result$lopt[size * (size - 1) / 2 + seq_len(size), 1]
        }))
    """
    return time_r_code("leaps", code, is_serial=Y.ndim > 1, **convert_to_r_layout(X, Y))


def time_selection(search, X, Y, family="gaussian"):
    return time_call(lambda: search(jd.Model(X, Y, family)).selected)


def compute_mismatch_fraction(actual, expected):
    return np.mean(actual[: len(expected)] != expected)


def benchmark_selection(title, timing, peers, **targets):
    return run_benchmark(
        title, timing, peers, tolerance=0, compute_difference=compute_mismatch_fraction, **targets
    )


@register_job
def stepwise():
    X, Y = simulate_data((5_000,), 100, 10)
    peers = {"step (on 5%, scaled)": lambda: time_r_step(X, Y, "lm(y ~ ., frame)", fraction=0.05)}
    title = "stepwise: 5,000 data sets, 100 x 10"
    yield benchmark_selection(title, time_selection(jd.stepwise, X, Y), peers, must=500, goal=1500)


@register_job
def logistic_stepwise():
    fit = "glm(y ~ ., binomial, frame)"
    X, y = simulate_data((), 10_000, 30, "binomial")
    timing, peers = (
        time_selection(jd.stepwise, X, y, "binomial"),
        {"step": lambda: time_r_step(X, y, fit)},
    )
    yield benchmark_selection("logistic stepwise: 10,000 x 30", timing, peers)

    X, Y = simulate_data((500,), 300, 8, "binomial")
    peers = {"step (on 10%, scaled)": lambda: time_r_step(X, Y, fit, fraction=0.1)}
    title = "logistic stepwise: 500 data sets, 300 x 8"
    yield benchmark_selection(title, time_selection(jd.stepwise, X, Y, "binomial"), peers)


def select_with_table(model):
    """leaps always finds the best subset of each size, and `best_subset` only for its table."""
    result = jd.best_subset(model)
    result.table()
    return result


def benchmark_best_subset(title, batch_shape, n, p, search=jd.best_subset, **targets):
    X, Y = simulate_data(batch_shape, n, p)
    peers = {"leaps": lambda: time_leaps(X, Y)}
    return benchmark_selection(f"{title}{n} x {p}", time_selection(search, X, Y), peers, **targets)


@register_job
def best_subset():
    yield benchmark_best_subset(
        "best subset: 5,000 data sets, ", (5_000,), 100, 10, must=4, goal=40
    )


@register_job
def other_subsets():
    yield benchmark_best_subset("best subset: 1,000 data sets, ", (1_000,), 200, 14)
    yield benchmark_best_subset("best subset: 200 data sets, ", (200,), 200, 20)
    yield benchmark_best_subset("best subset: ", (), 200, 30)
    yield benchmark_best_subset(
        "best subset of each size: 200 data sets, ", (200,), 200, 20, select_with_table
    )
    yield benchmark_best_subset("best subset of each size: ", (), 200, 30, select_with_table)
    X, y = simulate_data((), 200, 15, "binomial")
    yield benchmark_selection(
        "logistic best subset: 200 x 15", time_selection(jd.best_subset, X, y, "binomial"), {}
    )
