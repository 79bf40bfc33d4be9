"""Plain JAX implementations that serve as peers on a GPU, where few libraries run."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

INVERSE_LINKS = {"gaussian": lambda eta: eta, "binomial": jax.nn.sigmoid, "poisson": jnp.exp}
#: The upper bound on the derivative of each inverse link.
MAX_MEAN_DERIVATIVE = {"gaussian": 1.0, "binomial": 0.25}
MAX_STEPS = 20_000
STEPS_PER_CHECK = 10


def fit_newton(family, design, y):
    """Take full steps until the decrement is below jaxdev's default. Column 0 is the intercept."""

    def take_step(state):
        coef, _, step_count = state
        eta = design @ coef
        mean, weights = jax.jvp(INVERSE_LINKS[family], (eta,), (jnp.ones_like(eta),))
        gradient = (y - mean) @ design
        direction = jax.scipy.linalg.solve((design.T * weights) @ design, gradient, assume_a="pos")
        return coef + direction, gradient @ direction, step_count + 1

    start = jnp.zeros(design.shape[1]).at[0].set(jnp.log(y.mean()) if family == "poisson" else 0)
    return lax.while_loop(lambda s: (s[1] > 1e-8) & (s[2] < 50), take_step, (start, jnp.inf, 0))[0]


def fit_fista(family, tol, X, y, lambdas):
    """Take accelerated proximal steps with restarts, until all lambdas meet `tol`."""
    n, p = X.shape
    means, scales = X.mean(0), X.std(0)
    design = jnp.c_[jnp.ones(n), (X - means) / scales]
    thresholds = lambdas[:, None] * (jnp.arange(p + 1) > 0)
    gram, cross_products = design.T @ design / n, y @ design / n

    def multiply_gram(coef):
        return coef @ gram if n > p else coef @ design.T @ design / n

    def compute_gradient(coef):
        if family == "gaussian":
            return multiply_gram(coef) - cross_products
        return INVERSE_LINKS[family](coef @ design.T) @ design / n - cross_products

    def run_power_iteration(_, vector):
        return multiply_gram(vector / jnp.linalg.norm(vector))

    max_eigenvalue = jnp.linalg.norm(lax.fori_loop(0, 20, run_power_iteration, jnp.ones(p + 1)))
    step_size = 1 / (1.1 * MAX_MEAN_DERIVATIVE[family] * max_eigenvalue)

    def take_step(_, state):
        coef, previous, momentum_steps = state
        extrapolated = coef + momentum_steps / (momentum_steps + 3) * (coef - previous)
        gradient_step = extrapolated - step_size * compute_gradient(extrapolated)
        updated = gradient_step - jnp.clip(
            gradient_step, -step_size * thresholds, step_size * thresholds
        )
        needs_restart = ((extrapolated - updated) * (updated - coef)).sum(1, keepdims=True) > 0
        return updated, coef, jnp.where(needs_restart, 0, momentum_steps + 1)

    def is_active(carry):
        (coef, _, _), step_count = carry
        gradient = compute_gradient(coef)
        violation = jnp.where(
            coef != 0, abs(gradient + thresholds * jnp.sign(coef)), abs(gradient) - thresholds
        )
        return (violation > tol * lambdas[:, None]).any() & (step_count < MAX_STEPS)

    run_steps = functools.partial(lax.fori_loop, 0, STEPS_PER_CHECK, take_step)
    zeros = jnp.zeros_like(thresholds)
    (coef, _, _), _ = lax.while_loop(
        is_active,
        lambda carry: (run_steps(carry[0]), carry[1] + STEPS_PER_CHECK),
        ((zeros, zeros, zeros[:, :1]), 0),
    )
    slopes = coef[:, 1:] / scales
    return jnp.c_[coef[:, 0] - slopes @ means, slopes]
