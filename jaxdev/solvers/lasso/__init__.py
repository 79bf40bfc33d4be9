"""Solvers for L1-penalised problems: exact quadratic steps, proximal methods and paths."""
