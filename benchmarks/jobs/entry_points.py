"""Other entry points: groups, long formulas, predictions, the estimators and `jd.mle`."""

import functools
import itertools

import jax
import numpy as np
import pandas as pd
from scipy import optimize

import jaxdev as jd
from benchmarks.harness import register_job, run_benchmark, time_call, time_r_code
from benchmarks.jobs.glm import simulate_data


def make_table(family, row_count, column_count):
    X, y = simulate_data(family, (), row_count, column_count)
    names = [f"x{k}" for k in range(column_count)]
    return pd.DataFrame(X, columns=names).assign(y=y), "y ~ " + " + ".join(names)


def benchmark_groups(title, sizes):
    """The groups' rows are shuffled, so both sides must gather them."""
    table, formula = make_table(jd.Poisson(), sizes.sum(), 3)
    table["g"] = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    code = """
        family <- poisson(); X <- cbind(1, t(X)); g <- as.integer(g)
        # timed
        sapply(split(seq_along(y), g), function(rows)
            fastglmPure(X[rows, ], y[rows], family, method = 2)$coefficients)
    """
    arrays = {"X": table.filter(like="x"), "y": table["y"], "g": table["g"]}
    peers = {"fastglm": lambda: time_r_code("fastglm", code, is_serial=True, **arrays)}
    return run_benchmark(
        title, time_call(lambda: jd.glm(formula, table, "poisson", by="g").coef), peers
    )


@register_job
def groups():
    yield benchmark_groups("Poisson by group: 5,000 of 60 x 3", np.full(5000, 60))
    sizes = np.maximum(20_000 // np.arange(1, 2001), 40)
    yield benchmark_groups("Poisson by group: 2,000 of 40 to 20,000 x 3", sizes)


@register_job
def long_formula():
    table, formula = make_table(jd.Binomial(), 500_000, 8)
    table["f"] = np.random.default_rng(0).choice(list("abcde"), len(table))
    formula, fits = f"{formula} + f", {}

    def fit_jaxdev():
        fits["jaxdev"] = jd.glm(formula, table, "binomial")
        return fits["jaxdev"].coef

    def fit_glum():
        from glum import GeneralizedLinearRegressor

        peer = GeneralizedLinearRegressor(family="binomial", formula=formula, drop_first=True)
        fits["glum"] = peer.fit(table)
        return np.append(peer.intercept_, peer.coef_)

    def time_glum_prediction():
        if "glum" not in fits:
            fit_glum()
        return time_call(lambda: fits["glum"].predict(table), repeat_count=2)

    size = "500,000 rows, 8 numbers and a factor"
    yield run_benchmark(
        f"logistic formula: {size}",
        time_call(fit_jaxdev),
        {"glum": lambda: time_call(fit_glum, repeat_count=2)},
    )
    predictions = time_call(lambda: fits["jaxdev"].predict(table))
    yield run_benchmark(
        f"predictions from a table: {size}", predictions, {"glum": time_glum_prediction}
    )


@register_job
def estimators():
    from sklearn.linear_model import LogisticRegression

    from jaxdev.sklearn import GLMClassifier

    def time_probabilities(estimator, X, y):
        return time_call(lambda: estimator.fit(X, y).predict_proba(X))

    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8)
    for row_count, column_count in [(200, 5), (200_000, 20)]:
        data = simulate_data(jd.Binomial(), (), row_count, column_count)
        title = f"GLMClassifier, fit and predict_proba: {row_count:,} x {column_count}"
        peers = {"scikit-learn": lambda data=data: time_probabilities(peer, *data)}
        yield run_benchmark(title, time_probabilities(GLMClassifier(), *data), peers)


@register_job
def penalized_estimators():
    from sklearn.linear_model import Lasso, LassoCV

    from jaxdev.sklearn import LassoCVRegressor, LassoRegressor

    def time_coefficients(estimator, X, y):
        return time_call(lambda: estimator.fit(X, y).coef_, repeat_count=3)

    pairs = [
        (LassoRegressor(alpha=0.05, standardize=False), Lasso(0.05, tol=1e-8)),
        (LassoCVRegressor(standardize=False), LassoCV(tol=1e-8)),
    ]
    for (estimator, peer), shape in itertools.product(pairs, [(150, 12), (20_000, 120)]):
        data = simulate_data(jd.Gaussian(), (), *shape)
        peers = {"scikit-learn": functools.partial(time_coefficients, peer, *data)}
        title = f"{type(estimator).__name__}: {shape[0]:,} x {shape[1]}"
        yield run_benchmark(title, time_coefficients(estimator, *data), peers)


@register_job
def general_mle():
    X, y = simulate_data(jd.Gaussian(), (), 100_000, 5)

    def log_lik(params, data):
        return jax.scipy.stats.norm.logpdf(data[1], data[0] @ params["b"], params["scale"])

    def fit_jaxdev():
        return jd.mle(log_lik, {"b": np.zeros(5), "scale": jd.positive(1.0)}, (X, y)).params["b"]

    def compute_loss(point):
        z = (y - X @ point[:-1]) * np.exp(-point[-1])
        gradient = np.append(-(z @ X) * np.exp(-point[-1]), len(y) - z @ z)
        return (z @ z / 2) / len(y) + point[-1], gradient / len(y)

    def fit_scipy():
        return optimize.minimize(compute_loss, np.zeros(6), jac=True, method="L-BFGS-B").x[:-1]

    peers = {"SciPy with gradients": lambda: time_call(fit_scipy)}
    yield run_benchmark("jd.mle: a regression of 100,000 x 5", time_call(fit_jaxdev), peers)
