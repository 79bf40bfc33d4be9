"""Minimise an objective: Newton, optax and interior-point methods, and small dense algebra."""
