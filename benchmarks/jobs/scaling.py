"""Memory beyond the input and output, and time, as a job grows tenfold. Linux only."""

import re
from pathlib import Path

import jax

import jaxdev as jd
from benchmarks.harness import format_duration, format_row, register_job, time_call
from benchmarks.jobs.glm import simulate_data


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_scaling(title, family, X, y, take_tenth):
    """Time a tenth of the data and then all, with the peak memory of both, compilation included."""
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes, output_bytes = read_memory_bytes("VmRSS"), []

    def fit(X, y):
        result = jd.fit(jd.Model(X, y, family))
        output_bytes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(result.estimate)))
        return result.coef

    small, large = time_call(lambda: fit(*take_tenth(X, y))), time_call(lambda: fit(X, y))
    extra_mebibytes = (read_memory_bytes("VmHWM") - initial_bytes - max(output_bytes)) / 2**20
    growth = (
        f"{large.seconds / small.seconds:.1f} times a tenth's time; {extra_mebibytes:.0f} "
        "MiB beyond input and output"
    )
    return format_row(title, "", format_duration(large.seconds), growth)


@register_job
def many_members():
    X, Y = simulate_data(jd.Binomial(), (200_000,), 200, 5)
    yield measure_scaling(
        "logistic: 200,000 fits, 200 x 5", "binomial", X, Y, lambda X, Y: (X[:20_000], Y[:20_000])
    )


@register_job
def many_rows():
    X, y = simulate_data(jd.Binomial(), (), 5_000_000, 50)
    yield measure_scaling(
        "logistic, one fit of 5,000,000 x 50",
        "binomial",
        X,
        y,
        lambda X, y: (X[:500_000], y[:500_000]),
    )
