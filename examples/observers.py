"""From a table of trials to thresholds, tests of fit, and the shift between two conditions."""

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxdev as jd

# Four observers choose one of two intervals, with and without a mask that raises their thresholds.
rng = np.random.default_rng(1)
trials = pd.MultiIndex.from_product(
    [["A", "B", "C", "D"], ["clear", "masked"], np.geomspace(1, 16, 8), range(60)],
    names=["observer", "condition", "contrast", "repeat"],
).to_frame(index=False)
midpoint = trials.observer.map({"A": 3.0, "B": 3.5, "C": 4.0, "D": 2.8})
midpoint *= np.where(trials.condition == "masked", 1.5, 1.0)
probability = 0.5 + 0.47 * expit(3 * np.log(trials.contrast / midpoint))
trials["correct"] = rng.random(len(trials)) < probability

# One row for each trial gives the same curves, but counts give a deviance that can test them.
levels = trials.groupby(["observer", "condition", "contrast"], as_index=False).agg(
    k=("correct", "sum"), n=("correct", "size")
)
options = {
    "family": jd.Psychometric(guess=0.5, lapse=jd.bounded(0.02, 0.0, 0.1)),
    "trials": "n",
    "by": "observer",
}
common_curve = jd.glm("k ~ log(contrast)", levels, **options)
shifted = jd.glm("k ~ log(contrast) + condition", levels, **options)

conditions = {"condition": ["clear", "masked"]}
intervals = shifted.threshold_interval(0.75, conditions).reshape(-1, 2)
thresholds = pd.DataFrame(
    {
        "threshold": shifted.threshold(0.75, conditions).ravel(),
        "low": intervals[:, 0],
        "high": intervals[:, 1],
    },
    pd.MultiIndex.from_product([shifted.model.groups, conditions["condition"]]),
)
print("Contrast for 75% correct, with its 95% interval", thresholds.round(2), sep="\n")

tests = {
    "lapse": shifted.aux["lapse"],
    "p of fit": jd.goodness_of_fit(shifted, draws=499).pvalue,
    "p of no shift": jd.lr_test(common_curve, shifted).pvalue,
}
print(pd.DataFrame(tests, shifted.model.groups).round(4))
