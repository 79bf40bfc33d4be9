"""A user's function is frozen when it is given, and compiled code is keyed on what it computes."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxdev as jd
from jaxdev.execution.closures import trace_real_function
from jaxdev.execution.workarounds import guard_program
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.numerics.compatibility import MISCOMPILED_PRIMITIVES
from jaxdev.numerics.special import log_abs_gamma

X = np.linspace(-1, 1, 12)[:, None]
Y = np.array([1.0, 0, 2, 1, 3, 2, 5, 3, 4, 8, 6, 9])
RATE = 1.0


def scaled_exp(eta):
    return jnp.exp(RATE * eta)


def poisson_log_prob(y, mu):
    return jax.scipy.stats.poisson.logpmf(y, mu)


def fit_poisson(link, y=Y):
    return jd.fit(jd.Model(X, y, jd.Poisson(link)))


def make_scaled_identity(kind, state):
    """A function that computes state[0] * x, or has that derivative, by one of JAX's mechanisms."""

    def add_step(_, x):
        return state[0] * x

    def build_with_rule(x):
        return x

    forward, reverse = jax.custom_jvp(build_with_rule), jax.custom_vjp(build_with_rule)
    forward.defjvp(lambda x, t: (forward(*x), state[0] * t[0]))
    reverse.defvjp(lambda x: (reverse(x), None), lambda _, g: (state[0] * g,))
    return {
        "array": lambda x: (state * x).sum(),
        "0-d array": lambda x: state.reshape(()) * x,
        "new jit": lambda x: jax.jit(lambda x: state * x)(x).sum(),
        "cached jit": jax.jit(lambda x: state[0] * x),
        "loop": lambda x: jax.lax.fori_loop(0, 1, add_step, x),
        "custom_jvp": forward,
        "custom_vjp": reverse,
    }[kind]


@pytest.mark.parametrize(
    "kind", ["array", "0-d array", "new jit", "cached jit", "loop", "custom_jvp", "custom_vjp"]
)
def test_links_keep_the_values_at_their_construction(kind):
    state = np.array([2.0])
    function = make_scaled_identity(kind, state)
    old, same = jd.Link(function), jd.Link(make_scaled_identity(kind, state))
    state[0] = 3.0
    new = jd.Link(function)
    state[0] = 4.0
    assert old == same == copy.deepcopy(old)
    assert old != new
    compute_derivative = jax.jit(lambda link: link.mean_derivative(1.0))
    assert [compute_derivative(link) for link in (old, new)] == [2.0, 3.0]


def test_a_rule_of_a_rule_is_frozen():
    @jax.custom_jvp
    def compute_derivative(x):
        return 2 * x

    @jax.custom_jvp
    def compute_square(x):
        return x * x

    compute_derivative.defjvps(lambda tangent, *_: curvature * tangent)
    compute_square.defjvps(lambda tangent, _, x: compute_derivative(x) * tangent)
    for curvature in (2.0, 8.0):
        fit = jd.mle(lambda mean, y: -compute_square(y - mean), Y.mean(), Y)
        assert_allclose(fit.se, (12 * curvature) ** -0.5)


def test_a_fit_keeps_its_link_and_a_pickle_checks_it(monkeypatch, compilations):
    fit = fit_poisson(jd.Link(scaled_exp))
    saved, expected = pickle.dumps(fit), np.exp(fit.coef[0] + fit.coef[1] * X[:, 0])
    with compilations() as compiled:
        fit_poisson(jd.Link(lambda eta: jnp.exp(1.0 * eta)))
    assert not compiled
    assert pickle.loads(saved).family == fit.family
    monkeypatch.setitem(globals(), "RATE", 2.0)
    assert_allclose(fit.fitted, expected)
    with pytest.raises(pickle.UnpicklingError, match="not the link that was pickled"):
        pickle.loads(saved)


@pytest.mark.slow
def test_traced_parameters_of_a_link():
    def fit_with(parameters):
        return fit_poisson(jd.Link(lambda eta: jnp.exp(parameters[0] * eta + parameters[1])))

    a, b = fit_poisson("log").coef
    actual = jax.jacrev(lambda p: fit_with(p).coef)(np.array([2.0, 1.0]))
    assert_allclose(actual, [[(1 - a) / 4, -1 / 2], [-b / 4, 0]], atol=1e-7)
    fits = jax.vmap(fit_with)(np.array([[2.0, 1.0], [1.0, 0.0]]))
    assert_allclose(fits.coef, [[(a - 1) / 2, b / 2], [a, b]], rtol=1e-7)
    assert_allclose(fits.predict_interval()[0], fits[1].predict_interval(), rtol=1e-6)


def test_the_predictor_of_a_custom_link_has_derivatives():
    link = jd.Link(jnp.exp)
    actual = jax.jit(lambda mean: compute_derivatives(link.compute_predictor, mean))(2.0)
    assert_allclose(actual, [np.log(2), 1 / 2, -1 / 4], rtol=1e-10)


def draw_from(sample):
    family, keys = jd.family(poisson_log_prob, sample=sample), np.arange(3, dtype=np.uint64)
    return lambda: jax.jit(lambda f: f.sample(keys, jnp.zeros(3), 1.0, 1.0, {}))(family)


def test_samplers_close_over_arrays_keys_and_tracers():
    shift, key = np.array([1.0]), jax.random.key(5)

    def sample(_, mu):
        return mu + shift.sum() + jax.random.uniform(key) + (shift * mu).sum()

    old = draw_from(sample)
    shift[0] = 2.0
    assert_allclose([old()[0], draw_from(sample)()[0]], jax.random.uniform(key) + np.array([3, 5]))
    keys = jax.random.split(key)
    actual = jax.vmap(lambda key: draw_from(lambda _, mu: mu * jax.random.uniform(key))())(keys)
    assert_allclose(actual[:, 0], jax.vmap(jax.random.uniform)(keys))


def test_samplers_keep_the_random_bits_of_their_configuration():
    def sample(key, mu):
        return jax.random.uniform(key, (3,))[2]

    default = draw_from(sample)
    with jax.threefry_partitionable(False):
        other = draw_from(sample)
        default_inside, other_inside = default(), other()
    assert_array_equal([default(), other()], [default_inside, other_inside])
    assert (default_inside != other_inside).all()
    family = jd.family(poisson_log_prob, sample=sample)
    with jax.threefry_partitionable(False):
        assert jd.family(poisson_log_prob, sample=sample) != family


def test_mle_closes_over_a_key(compilations):
    def fit_mean(key):
        fit = jd.mle(lambda mean, _: -((jax.random.normal(key, (5,)) - mean) ** 2), 0.0)
        return fit.params

    keys = jax.random.split(jax.random.key(0))
    first, second = keys
    expected = [jax.random.normal(key, (5,)).mean() for key in keys]
    assert_allclose(fit_mean(first), expected[0])
    with compilations() as compiled:
        actual = fit_mean(second)
    assert not compiled
    assert_allclose(actual, expected[1])


def test_an_optimizer_reads_its_current_schedule():
    def fit_mean():
        return jd.mle(lambda mean, y: -((y - mean) ** 2) / 2, 0.0, Y, solver=solver, max_iter=1)

    solver = optax.sgd(lambda _: rate)
    for rate in (0.5, 0.25):
        with pytest.warns(jd.FitWarning):
            assert_allclose(fit_mean().params, rate * Y.mean())


def test_log_gamma_matches_scipy_on_the_real_line():
    x = np.r_[-170.3, -20.5, -3 + 1e-9, -2.5, -1.3, -0.5, -1e-12, 1e-12, 0.5, 3.0, 1e6]
    value, first, second = jax.jit(lambda x: compute_derivatives(log_abs_gamma, x))(np.r_[x, 0, -2])
    assert_allclose(value, [*special.gammaln(x), np.inf, np.inf], rtol=1e-12)
    assert_allclose(first[:-2], special.digamma(x), rtol=1e-6)
    expected = np.where(x > 0, special.polygamma(1, abs(x)), 0.0)
    reflected = (np.pi / np.sin(np.pi * (x - x.round())[:7])) ** 2 - special.polygamma(1, 1 - x[:7])
    assert_allclose(second[:-2], np.r_[reflected, expected[7:]], rtol=1e-10)
    assert np.isnan(first[-2:]).all()
    fit = jd.mle(lambda x, _: -jax.scipy.special.gammaln(x), -0.4)
    assert_allclose(fit.params, -0.5040830082644554, rtol=1e-9)


@pytest.mark.slow
def test_second_derivative_of_a_searched_deviance():
    def log_prob(y, mu):
        return -((y - 2 * mu) ** 2) / 2 - mu**2 * y / 2

    def compute_exact(y):
        return 2 * (log_prob(y, 2 * y / (4 + y)) - log_prob(y, 1.0))

    family = jd.family(log_prob, "identity")
    actual = jax.jit(jax.hessian(lambda y: family.deviance(y, jnp.ones(()), {})))(3.0)
    assert_allclose(actual, jax.hessian(compute_exact)(3.0), rtol=1e-7)


@pytest.mark.skipif(not MISCOMPILED_PRIMITIVES, reason="this JAX needs no guard")
def test_miscompilation_guard_applies_only_on_a_cpu(monkeypatch):
    program, constants = trace_real_function(lambda x: (x @ x.T).sum(), "function", X)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    guarded = guard_program(program)
    traced = jax.jit(jax.grad(lambda x: guarded(constants, x))).trace(X)
    assert "reduce_precision" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "reduce_precision" not in traced.lower(lowering_platforms=("tpu",)).as_text()
