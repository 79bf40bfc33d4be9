"""One fit: initialise, solve, classify the termination, and compute the statistics."""
