"""Simulation studies: a grid of cells, and many replicates of each."""
