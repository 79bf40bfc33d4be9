"""A design matrix as a linear operator, and the bases in which it is well conditioned."""
