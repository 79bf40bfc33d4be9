"""Run chunks of members inside one trace, and the `vmap` rules that batching needs."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array, PyTree, is_accelerator
from jaxdev.configuration import with_standard_settings
from jaxdev.execution import planning, sharding
from jaxdev.execution.compilation import get_default_device
from jaxdev.execution.members import Block, Kernel, Members, StaticInt, TracedRows, get_row_count

# A call that replaces some earlier results, as a fallback path does, is for few of the members.
_EXPECTED_RERUN_FRACTION = 1 / 256
_MIN_REGROUPED_MEMBERS = 1024
# The size of one member's loop state.
_STATE_ELEMENTS = 96
_GROUPS_PER_CHUNK = 16
_MIN_GROUP_SIZE = 16
# A group stops iterating once at most this fraction of its members are active.
_MIN_ACTIVE_FRACTION = 0.75


def run_member(
    kernel: Kernel, columns: PyTree, batched_args: PyTree, size: Array | None, shared_args: PyTree
) -> PyTree:
    """Run `kernel` on one member, whose rows from `size` on are padding."""
    row_index = jnp.arange(get_row_count(columns), dtype=jnp.int32)
    is_data = jnp.ones(row_index.shape, bool) if size is None else row_index < size
    return kernel(TracedRows(Block(columns, is_data, row_index)), batched_args, shared_args)


def _get_member_inputs(members: Members) -> PyTree:
    return members.columns, members.batched_args, members.segments and members.segments.size


def run_chunks(
    kernel: Kernel,
    members: Members,
    shared_args: PyTree,
    chunk_size: int,
    count: Array,
    order: Array | None = None,
    into: PyTree = None,
) -> PyTree:
    """Run the first `count` members, in `order` if given. Results have one flat batch axis.

    Each chunk leaves its loops when its own members are done, and only one is in memory.
    """
    inputs = _get_member_inputs(members)
    axes = jax.tree.map(lambda leaf: None if members.is_shared(leaf) else 0, inputs)
    run = jax.vmap(lambda *args: run_member(kernel, *args), (*axes, None), axis_size=chunk_size)
    run = jax.jit(run)

    def get_indices(start: Array) -> Array:
        indices = start + jnp.arange(chunk_size)
        return indices if order is None else order[jnp.minimum(indices, count - 1)]

    def gather(leaf: Array, start: Array) -> Array:
        if members.is_shared(leaf):
            return members.squeeze(leaf)
        if order is None and leaf.shape[: members.batch_ndim] == members.shape:
            flat = leaf.reshape(members.size, *leaf.shape[members.batch_ndim :])
            return lax.dynamic_slice_in_dim(flat, start, chunk_size)
        return members.take(jnp.asarray(leaf), get_indices(start))

    def run_chunk(start: Array) -> PyTree:
        return run(*jax.tree.map(lambda leaf: gather(leaf, start), inputs), shared_args)

    def store(result: Array, part: Array, start: Array) -> Array:
        if order is None:
            return lax.dynamic_update_slice_in_dim(result, part, start, 0)
        return result.at[get_indices(start)].set(part)

    def step(chunk_index: Array, results: PyTree) -> PyTree:
        # The last chunk overlaps the previous one instead of running past the end.
        start = jnp.minimum(chunk_index * chunk_size, members.size - chunk_size)
        return jax.tree.map(lambda a, b: store(a, b, start), results, run_chunk(start))

    if into is None:
        types = jax.eval_shape(run_chunk, 0)
        into = jax.tree.map(lambda t: jnp.zeros((members.size, *t.shape[1:]), t.dtype), types)
    return lax.fori_loop(0, (count + chunk_size - 1) // chunk_size, step, into)


def run_traced(
    kernel: Kernel,
    members: Members,
    shared_args: PyTree,
    where: Array | None,
    into: PyTree,
    static_chunk_size: StaticInt | None = None,
) -> PyTree:
    """The traced form of `map_members`."""
    shape, size = members.shape, members.size

    def run_single() -> PyTree:
        inputs = _get_member_inputs(members)
        columns, args, length = jax.tree.map(lambda a: jnp.asarray(members.squeeze(a)), inputs)
        result = run_member(kernel, columns, args, length, shared_args)
        return jax.tree.map(lambda leaf: jnp.reshape(leaf, shape + jnp.shape(leaf)), result)

    if size == 1:
        if where is None or into is None:
            return run_single()
        return lax.cond(where.any(), run_single, lambda: into)
    if members.mesh is not None:
        return _run_on_mesh(kernel, members, shared_args, where, into)
    expected_count = size if into is None else int(size * _EXPECTED_RERUN_FRACTION)
    chunk_size = int(static_chunk_size or 0) or planning.get_traced_chunk_size(
        members, get_default_device(), expected_count
    )
    if where is None:
        results = run_chunks(kernel, members, shared_args, chunk_size, size)
    else:
        mask = jnp.ravel(where)
        into = jax.tree.map(lambda a: jnp.reshape(a, (size, *a.shape[len(shape) :])), into)
        order = jnp.nonzero(mask, size=size)[0]
        results = run_chunks(kernel, members, shared_args, chunk_size, mask.sum(), order, into)
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)


def _run_on_mesh(
    kernel: Kernel, members: Members, shared_args: PyTree, where: Array | None, into: PyTree
) -> PyTree:
    """`run_traced` on equal shards of the members, padded with copies of the last member."""
    mesh, size = sharding.get_mesh_for_tracers(members.mesh, members), members.size
    padding = -size % mesh.size

    def flatten(leaf: Array) -> Array:
        if members.is_shared(leaf):
            return members.squeeze(leaf)[None]
        if leaf.shape[: members.batch_ndim] == (size,) and not padding:
            return leaf
        index = jnp.minimum(jnp.arange(size + padding), size - 1)
        return members.take(sharding.reshard(jnp.asarray(leaf), mesh), index)

    def run_shard(inputs: PyTree, shared_args: PyTree) -> PyTree:
        return run_traced(kernel, inputs[0], shared_args, *inputs[1:])

    def unflatten(leaf: Array) -> Array:
        return sharding.reshard(leaf, mesh)[:size].reshape(members.shape + leaf.shape[1:])

    inputs = (replace(members, batch_ndim=1, mesh=None), where, into)
    is_sharded = (jax.tree.map(lambda leaf: not members.is_shared(leaf), inputs), False)
    args = jax.tree.map(flatten, inputs), shared_args
    return jax.tree.map(unflatten, sharding.map_shards(run_shard, mesh, is_sharded, *args))


def _get_vmap_axes(is_batched: PyTree) -> PyTree:
    return jax.tree.map(lambda flag: 0 if flag else None, is_batched)


def absorb_vmap(function: Callable[[Members, PyTree], PyTree]) -> Callable[..., PyTree]:
    """Make a caller's `vmap` of `function(members, shared_args)` one more axis of `members`."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @with_standard_settings
    def apply_vmap(_: int, is_batched: PyTree, members: Members, shared_args: PyTree) -> PyTree:
        if any(jax.tree.leaves(is_batched[1])):
            result = jax.vmap(function, _get_vmap_axes(tuple(is_batched)))(members, shared_args)
        else:
            members = jax.tree.map(lambda a, flag: a if flag else a[None], members, is_batched[0])
            result = wrapped(replace(members, batch_ndim=members.batch_ndim + 1), shared_args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def vmap_sequentially(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """On a CPU, make a `vmap` of `function` a loop, so that each member takes its own branches."""
    if is_accelerator(get_default_device().platform):
        return function
    return jax.custom_batching.sequential_vmap(with_standard_settings(function))


def enable_regrouping(members: Members) -> Members:
    """`members`, in larger chunks if there are many: only one group must fit in the cache."""
    if members.size < _MIN_REGROUPED_MEMBERS or members.segments is not None:
        return members
    member_size = members.row_count * members.batched_width + _STATE_ELEMENTS
    return replace(members, workspace_size=member_size)


def run_regrouping_loop(
    is_active: Callable[[PyTree], Array], body: Callable[..., PyTree], carry: PyTree, inputs: PyTree
) -> PyTree:
    """`carry = body(carry, inputs)` while `is_active(carry)`, for very unequal iteration counts.

    Under `vmap`, the active members are repeatedly gathered into small groups, so finished ones
    cost nothing. `body` must leave the results of a finished member unchanged, and neither function
    may close over a member's arrays.
    """

    @jax.custom_batching.custom_vmap
    def run_loop(carry: PyTree, inputs: PyTree) -> PyTree:
        return lax.while_loop(is_active, lambda state: body(state, inputs), carry)

    @run_loop.def_vmap
    @with_standard_settings
    def apply_vmap(size: int, is_batched: PyTree, carry: PyTree, inputs: PyTree) -> PyTree:
        carry, inputs = jax.tree.map(jnp.asarray, (carry, inputs))
        group_size = min(size, max(size // _GROUPS_PER_CHUNK, _MIN_GROUP_SIZE))
        step = jax.vmap(body, (0, _get_vmap_axes(is_batched[1])))
        get_active_mask = jax.vmap(is_active)

        def run_group(index: Array, carry: PyTree, threshold: Array) -> PyTree:
            def gather(leaf: Array, has_batch_axis: bool = True) -> Array:
                return leaf.at[index].get(mode="promise_in_bounds") if has_batch_axis else leaf

            def scatter(leaf: Array, part: Array) -> Array:
                return leaf.at[index].set(part, mode="promise_in_bounds")

            group_inputs = jax.tree.map(gather, inputs, is_batched[1])
            group_carry = lax.while_loop(
                lambda state: get_active_mask(state).sum() > threshold,
                lambda state: step(state, group_inputs),
                jax.tree.map(gather, carry),
            )
            return jax.tree.map(scatter, carry, group_carry)

        def run_all_groups(carry: PyTree) -> PyTree:
            mask = get_active_mask(carry)
            order, count = jnp.nonzero(mask, size=size)[0], mask.sum()

            def run_group_at(k: Array, carry: PyTree) -> PyTree:
                # Copies of the last member pad the last group.
                index = order[jnp.minimum(k * group_size + jnp.arange(group_size), count - 1)]
                threshold = jnp.where(count > group_size, int(_MIN_ACTIVE_FRACTION * group_size), 0)
                return run_group(index, carry, threshold)

            return lax.fori_loop(0, (count + group_size - 1) // group_size, run_group_at, carry)

        def broadcast(leaf: Array, has_batch_axis: bool) -> Array:
            return leaf if has_batch_axis else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

        carry = jax.tree.map(broadcast, carry, is_batched[0])
        result = lax.while_loop(lambda state: get_active_mask(state).any(), run_all_groups, carry)
        return result, jax.tree.map(lambda _: True, result)

    return run_loop(*jax.tree.map(jnp.asarray, (carry, inputs)))
