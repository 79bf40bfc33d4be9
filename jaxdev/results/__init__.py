"""`fit`, `glm` and `mle`, their result types, and the summaries of those."""
