"""A small study that the tests share with the processes that they start."""

import jax
import jax.numpy as jnp

import jaxdev as jd
from jaxdev.execution import replicates

GRID = {"n": [6], "shift": [0.0, 0.5, 1.0]}
SCALE = 1.0
#: The start of the warning about the NaN values of "root".
FAILURE_WARNING = "Of .* some have failed results"


def generate(key, n, shift):
    return shift + SCALE * jax.random.normal(key, (n,))


def analyse(data, n, shift):
    z = data.sum() / n**0.5
    return {"z": z, "root": jnp.sqrt(z + 2), "positive": (data > 0).sum(), "reject": z > 1.645}


def run_example(grid=GRID, **options):
    return jd.study(generate, analyse, grid, **{"replicates": 5000} | options)


def use_small_batches(set_attribute=setattr):
    """Give each cell many dispatch batches on any device. A GPU's chunk would hold a whole cell."""
    set_attribute(replicates, "get_chunk_size", lambda *_: 512)
    set_attribute(replicates, "TARGET_BATCH_SECONDS", 0.0)
