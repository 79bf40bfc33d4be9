"""The batch, tall and LASSO jobs at ten times their size, against peers on the same GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxdev as jd
from benchmarks import gpu_peers
from benchmarks.harness import (
    compute_max_difference,
    format_duration,
    format_row,
    register_job,
    run_benchmark,
    time_call,
)
from benchmarks.jobs.glm import add_intercept, simulate_data
from benchmarks.jobs.lasso import AGREEMENT_TOLERANCE, TOL, Case

#: For each location of the data: the function that puts it there, and the required speed ratio.
LOCATIONS = {
    "from NumPy": (lambda arrays: jax.tree.map(np.asarray, arrays), 2),
    "on the GPU": (jax.device_put, 1.5),
}
GLMAX_BATCH_SIZE = 20_000
AGREEMENT_WITH_CPU = 1e-6


def register_gpu_job(function):
    """Register a job that yields a "no GPU" row where there is no GPU."""

    @functools.wraps(function)
    def generate_rows():
        if jax.default_backend() == "gpu":
            yield from function()
        else:
            yield format_row(f"{function.__name__}: no GPU")

    return register_job(generate_rows)


def make_glm_peers(family, is_batch, is_shared):
    """Map each peer to a function that returns its compiled variants; the fastest is reported."""

    def compile_with_vmap(fit):
        return jax.jit(jax.vmap(fit, (None if is_shared else 0, 0)) if is_batch else fit)

    def map_in_batches(fit, X, Y):
        if is_shared:
            return jax.lax.map(functools.partial(fit, X), Y, batch_size=GLMAX_BATCH_SIZE)
        return jax.lax.map(lambda pair: fit(*pair), (X, Y), batch_size=GLMAX_BATCH_SIZE)

    @functools.cache
    def make_newton_variants():
        return [compile_with_vmap(functools.partial(gpu_peers.fit_newton, family.name))]

    @functools.cache
    def make_glmax_variants():
        import glmax

        def fit(X, y):
            return glmax.fit(getattr(glmax, family.name.title())(), X, y).params.beta

        return [compile_with_vmap(fit)] + [
            jax.jit(functools.partial(map_in_batches, fit))
        ] * is_batch

    return {"Newton": make_newton_variants, "glmax": make_glmax_variants}


def time_fastest_variant(make_variants, arrays):
    timings = (
        time_call(functools.partial(variant, *arrays), repeat_count=2)
        for variant in make_variants()
    )
    return min(timings, key=lambda timing: timing.seconds)


@functools.partial(jax.jit, static_argnums=range(5))
def simulate_on_gpu(family_name, batch_shape, n, p, is_shared):
    """`X`, `X` with an intercept, and `y`, as in `simulate_data`, which would take far longer."""
    x_key, y_key = jax.random.split(jax.random.key(0))
    X = jax.random.normal(x_key, (n, p) if is_shared else (*batch_shape, n, p))
    eta, shape = X @ (np.resize([1.0, -1.0], p) / np.sqrt(p)), (*batch_shape, n)
    if family_name == "binomial":
        y = jax.random.bernoulli(y_key, jax.nn.sigmoid(0.3 + eta), shape)
    else:
        y = jax.random.poisson(y_key, jnp.exp(1.3 + eta / 2), shape)
    return X, jnp.concatenate([jnp.ones_like(X[..., :1]), X], -1), y.astype(float)


def benchmark_glm(title, family, batch_shape, n, p, *, is_shared=False):
    arrays = simulate_on_gpu(family.name, batch_shape, n, p, is_shared)
    peers = make_glm_peers(family, bool(batch_shape), is_shared)
    for location, (transfer, must) in LOCATIONS.items():
        X, design, y = transfer(arrays)
        timing = time_call(lambda X=X, y=y: jd.fit(jd.Model(X, y, family)).coef, repeat_count=4)
        data = design, y
        peer_timers = {
            name: functools.partial(time_fastest_variant, make_variants, data)
            for name, make_variants in peers.items()
        }
        yield run_benchmark(f"{title}, {location}", timing, peer_timers, must=must, goal=5)


def compute_results(family, X, y, device):
    with jax.default_device(device):
        fit = jd.fit(jd.Model(X, y, family))
        results = fit.coef, fit.se, fit.pvalues, fit.loglik, fit.status, fit.fitted
    return np.concatenate([np.ravel(values) for values in results])


@register_gpu_job
def gpu_agreement():
    """Estimates, errors, p-values, likelihoods and fitted means, against those of the CPU."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(1 + X[:, 0] / 2)), (2_000, 300))
    cases = {
        "probit, own designs": (
            probit := jd.Binomial("probit"),
            simulate_data(probit, (2_000,), 200, 5),
        ),
        "negative binomial, one design": (jd.NegativeBinomial(), (X, counts)),
        "Poisson, one fit": (jd.Poisson(), simulate_data(jd.Poisson(), (), 100_000, 30)),
    }
    for title, (family, data) in cases.items():
        devices = jax.devices()[0], jax.devices("cpu")[0]
        results = (compute_results(family, *data, device) for device in devices)
        if not (difference := compute_max_difference(*results)) <= AGREEMENT_WITH_CPU:
            raise AssertionError(f"{title}: the GPU differs from the CPU by {difference:.1e}")
        yield format_row(f"{title}, on the GPU", "", "", "the CPU", "", "", f"{difference:.0e}")


@register_gpu_job
def gpu_own_designs():
    title = "logistic, own designs: 200,000 fits, 200 x 5"
    yield from benchmark_glm(title, jd.Binomial(), (200_000,), 200, 5)


@register_gpu_job
def gpu_one_design():
    title = "Poisson, one design: 200,000 fits, 500 x 10"
    yield from benchmark_glm(title, jd.Poisson(), (200_000,), 500, 10, is_shared=True)


@register_gpu_job
def gpu_tall():
    yield from benchmark_glm("logistic, one fit of 10,000,000 x 50", jd.Binomial(), (), 10**7, 50)


def benchmark_lasso(title, case):
    """Neither glmax nor Newton's method has a LASSO, so the peer is a plain proximal method."""
    fista = functools.partial(gpu_peers.fit_fista, case.family, TOL)
    fista = jax.jit(jax.vmap(fista) if case.member_count > 1 else fista)
    arrays = [a if case.member_count > 1 else a[0] for a in (case.X, case.y, case.lambdas)]
    for location, (transfer, must) in LOCATIONS.items():
        data = transfer(arrays)
        timing = time_call(
            lambda d=data: jd.lasso_path(jd.Model(*d[:2], case.family), tol=TOL).coef, 2
        )
        assert case.compute_violation(timing.answer) <= TOL * 1.001
        peers = {"FISTA": lambda data=data: time_call(lambda: fista(*data), repeat_count=1)}
        yield run_benchmark(
            f"{title}: {case}, {location}",
            timing,
            peers,
            must=must,
            goal=5,
            tolerance=AGREEMENT_TOLERANCE,
        )


@register_gpu_job
def gpu_lasso():
    for shape in ((100_000, 1_000), (500, 100_000)):
        for family in ("gaussian", "binomial"):
            yield from benchmark_lasso("LASSO path", Case(family, *shape))
    yield from benchmark_lasso("20,000 LASSO paths", Case("gaussian", 100, 50, member_count=20_000))


@register_gpu_job
def gpu_beyond_memory():
    """Fit rolling windows of one series: views on the host, but full copies to the device."""
    n, p = 1_000, 5
    member_count = int(1.4 * jax.devices()[0].memory_stats()["bytes_limit"] / (8 * n * (p + 1)))
    X, y = simulate_data(jd.Binomial(), (), member_count + n - 1, p)
    X, Y = sliding_window_view(X, n, axis=0).swapaxes(1, 2), sliding_window_view(y, n)
    timing = time_call(lambda: jd.fit(jd.Model(X, Y, "binomial")).coef, repeat_count=0)
    checked_members = slice(None, None, member_count // 50)
    newton = jax.vmap(functools.partial(gpu_peers.fit_newton, "binomial"))
    max_difference = abs(
        timing.answer[checked_members]
        - newton(add_intercept(X[checked_members]), Y[checked_members])
    ).max()
    assert max_difference < 1e-6
    assert np.isfinite(timing.answer).all()
    peak_bytes = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    yield format_row(
        f"logistic: {member_count:,} fits, {n:,} x {p}, {(X.nbytes + Y.nbytes) / 2**30:.0f} GiB",
        format_duration(timing.first_call_seconds),
        "",
        f"at most {peak_bytes / 2**30:.1f} GiB on the GPU",
        "",
        "",
        f"{max_difference:.0e}",
    )
