"""Check this machine's GPU against its CPU, time the GPU, and time the scaling over cores."""

import os
import tempfile

import jax

from benchmarks.harness import CORE_COUNT
from benchmarks.jobs import cores, gpu

GPU_JOBS = gpu.gpu_agreement, gpu.gpu_own_designs, gpu.gpu_one_design, gpu.gpu_tall


def main():
    has_gpu = jax.default_backend() == "gpu"
    device = jax.devices()[0].device_kind if has_gpu else "no GPU"
    print(f"{CORE_COUNT} cores, {device}, JAX {jax.__version__}\n")
    print("| job | cold | warm | peers | ratio | must, goal | largest difference |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.update(JAXDEV_CACHE_DIR=cache_directory, TQDM_DISABLE="1")
        for job in (*GPU_JOBS * has_gpu, cores.core_scaling):
            for row in job():
                print(row, flush=True)


if __name__ == "__main__":
    main()
