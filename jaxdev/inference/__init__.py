"""Tests, goodness of fit, intervals, sandwich covariances, diagnostics and the bootstrap."""
