"""Give each device of a mesh its own members, with `shard_map`. Devices exchange only results."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdev.arrays import Array, PyTree
from jaxdev.configuration import bind_settings
from jaxdev.execution.compilation import OptimizationLevel, call_compiled, require_unforked_backend


def check_mesh(mesh: Any) -> None:
    """Raise an error unless `mesh` is None or a mesh that this process can use."""
    if mesh is None:
        return
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            "`mesh` must be a jax.sharding.Mesh, such as "
            f"jax.make_mesh((jax.device_count(),), ('batch',)); got {mesh!r}."
        )
    if not mesh.local_devices:
        raise ValueError("`mesh` holds no device of this process.")


def is_multiprocess(mesh: Any) -> bool:
    """Whether other processes make the same calls, which must then come in the same order."""
    return mesh is not None and len(mesh.local_devices) < mesh.size


def _flatten_mesh(mesh: Any) -> Any:
    return Mesh(mesh.devices.ravel(), ("jaxdev_members",))


def get_mesh_for_tracers(mesh: Any, tree: PyTree) -> Any:
    """`mesh` if the types of the caller's arrays refer to it; else a flat mesh of its devices."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    names = {each.axis_names for each in [jax.sharding.get_abstract_mesh(), *meshes]}
    return mesh if mesh.axis_names in names else _flatten_mesh(mesh)


def _call_on_new_thread(function: Callable[[], PyTree]) -> PyTree:
    """A new thread has neither the caller's trace nor its mesh."""
    require_unforked_backend()
    with ThreadPoolExecutor(1, "jaxdev") as executor:
        return executor.submit(bind_settings(function)).result()


def _get_spec(axis_names: tuple[str, ...], is_sharded: bool) -> Any:
    return PartitionSpec(axis_names) if is_sharded else PartitionSpec()


def reshard(array: Array, mesh: Any, *, is_sharded: bool = False) -> Array:
    """`array`, sharded or replicated over the mesh's explicit axes, where JAX infers neither."""
    pairs = zip(mesh.axis_names, mesh.axis_types, strict=True)
    if not (explicit_axes := tuple(name for name, kind in pairs if kind == AxisType.Explicit)):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, _get_spec(explicit_axes, is_sharded)))


def map_shards(
    function: Callable[..., PyTree], mesh: Any, is_sharded: PyTree, *args: PyTree
) -> PyTree:
    """`function` of each device's shard of `args`, with its results concatenated.

    `is_sharded` is a tree prefix of `args`, true for those that are split along their first axis.
    """

    def reshard_tree(flag: bool, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: reshard(leaf, mesh, is_sharded=flag), tree)

    specs = jax.tree.map(lambda flag: _get_spec(mesh.axis_names, flag), is_sharded)
    # Kernels start their loops from constants, which the check of varying axes would reject.
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=jax.P(mesh.axis_names), check_vma=False
    )(*jax.tree.map(reshard_tree, is_sharded, args))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _ShardedFunction:
    function: Callable[..., PyTree]
    mesh: Any

    def run(self, shared_args: PyTree, stacked_args: PyTree) -> PyTree:
        def run_shard(shared_args: PyTree, shard: PyTree) -> PyTree:
            result = self.function(*shared_args, *jax.tree.map(operator.itemgetter(0), shard))
            return jax.tree.map(lambda leaf: leaf[None], result)

        return map_shards(run_shard, self.mesh, (False, True), shared_args, stacked_args)


def replicate_on_mesh(tree: PyTree, mesh: Any) -> PyTree:
    """A copy on each device, of arrays that every process holds."""
    sharding = NamedSharding(_flatten_mesh(mesh), PartitionSpec())

    def replicate_leaf(leaf: Array) -> Array:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

    return _call_on_new_thread(lambda: jax.tree.map(replicate_leaf, tree))


def call_sharded(
    function: Callable[..., PyTree],
    mesh: Any,
    shared_args: PyTree,
    get_args: Callable[[int], PyTree],
    level: OptimizationLevel = OptimizationLevel.FULL,
) -> PyTree:
    """`function(*shared_args, *get_args(k))` on each device k, stacked in NumPy in every process.

    `shared_args` comes from `replicate_on_mesh`. `get_args` is called only for this process's
    devices, and may reuse its buffers.
    """
    mesh = _flatten_mesh(mesh)
    devices = {k: device for k, device in enumerate(mesh.devices) if device in mesh.local_devices}
    shards = [jax.tree.map(lambda leaf: np.array(leaf)[None], get_args(k)) for k in devices]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def stack_shards(*leaves: Array) -> Array:
        shape = (mesh.size, *leaves[0].shape[1:])
        arrays = jax.device_put(list(leaves), list(devices.values()))
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    def run() -> PyTree:
        args = _ShardedFunction(function, mesh), shared_args, jax.tree.map(stack_shards, *shards)
        output = NamedSharding(mesh, PartitionSpec()) if is_multiprocess(mesh) else sharding
        device = mesh.local_devices[0]
        return call_compiled(
            _ShardedFunction.run, *args, device=device, level=level, output_sharding=output
        )

    return jax.tree.map(np.asarray, _call_on_new_thread(run))


def gather_from_devices(values: Array, mesh: Any) -> Array:
    """The `values` of each device's process, stacked."""
    return call_sharded(jax.numpy.asarray, mesh, (), lambda _: (values,))
