"""The `Family` protocol, links, constraints, and the assembly of score and Hessian."""
