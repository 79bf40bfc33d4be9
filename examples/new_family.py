"""A new family in ten lines: the zero-inflated Poisson."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxdev as jd


def zero_inflated_poisson(y, mu, zero):
    count = jnp.log1p(-zero) + stats.poisson.logpmf(y, mu)
    return jnp.where(y == 0, jnp.logaddexp(jnp.log(zero), count), count)


family = jd.family(zero_inflated_poisson, link="log", aux={"zero": jd.bounded(0.1, 0, 1)})

rng = np.random.default_rng(2)
x = rng.normal(size=250)
data = {"x": x, "y": rng.poisson(np.exp(1 + 0.5 * x)) * (rng.random(250) > 0.3)}
fit = jd.glm("y ~ x", data, family)
print(fit.summary())
print(f"\nThe plain Poisson's AIC is {jd.glm('y ~ x', data, 'poisson').aic - fit.aic:.0f} higher.")
