"""Each module here registers its jobs with `benchmarks.harness.register_job`."""
