"""`jd.psychometric`, which fits psychometric functions to arrays of stimuli and counts."""
