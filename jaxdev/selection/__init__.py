"""Stepwise and best-subset selection, and data splitting."""
