"""Compare sharded fits and studies with unsharded ones. It needs a process of its own.

python on_devices.py DIRECTORY [ADDRESS PROCESS]
"""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from example_study import FAILURE_WARNING, run_example
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd

directory, *cluster = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
if cluster:
    address, process = cluster
    jax.distributed.initialize(
        address,
        2,
        int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
mesh = jax.make_mesh((2, 2), ("hosts", "devices"))
warnings.simplefilter("error")
warnings.filterwarnings("ignore", FAILURE_WARNING)

unsharded = run_example()
if jax.process_index() == 0:
    run_example(replicates=700, checkpoint=Path(directory, "0"))
# In a cluster, only one of the processes finds finished work.
with jax.set_mesh(mesh):
    sharded = run_example(mesh=mesh, checkpoint=Path(directory, str(jax.process_index())))
assert sharded.table().equals(unsharded.table())

rng = np.random.default_rng(0)
X, y = rng.normal(size=(1001, 10, 1)), rng.normal(size=(1001, 10))
model = jd.Model(X, y)
fits = jd.fit(model, mesh=mesh)
x = X[..., 0] - X[..., 0].mean(1, keepdims=True)
assert_allclose(fits.coef[:, 1], (x * y).sum(1) / (x * x).sum(1), atol=1e-12)
if not cluster:
    jax.tree.map(assert_array_equal, fits.estimate, jd.fit(model).estimate)
    sharded_design = jax.device_put(X, jax.NamedSharding(mesh, jax.P()))
    slopes = jax.jit(lambda X: jd.fit(jd.Model(X, y), mesh=mesh).coef[:, 1])(sharded_design)
    assert_allclose(slopes, fits.coef[:, 1], atol=1e-12)
    assert len(slopes.sharding.device_set) == 4
print("agreed on", mesh.size, "devices")
