"""Do the figures of `compare` over several envs agree with rliable's?

pip install rliable "pandas<3"
python experiments/benchmarks/rliable_agreement.py
"""

import sys

import numpy as np
from rliable import library, metrics

from ppo_gym.analysis.aggregates import interquartile_mean, probability_of_improvement

rng = np.random.default_rng(0)
ours, theirs = rng.normal(0.6, 0.3, (7, 5)).round(1), rng.normal(0.5, 0.3, (6, 5)).round(1)
pairs = {
    "IQM": (interquartile_mean(ours.T), ours, lambda x: np.array([metrics.aggregate_iqm(x)])),
    "probability of improvement": (
        probability_of_improvement(ours.T, theirs.T),
        (ours, theirs),
        metrics.probability_of_improvement,
    ),
}
agree = True
for name, (found, scores, measure) in pairs.items():
    value, bounds = library.get_interval_estimates({"": scores}, measure, reps=10_000)
    expected = np.append(value[""], bounds[""])
    print(f"{name}: {np.round(found, 4)} here, and {expected.round(4)} by rliable")
    agree &= np.allclose(found, expected, rtol=0, atol=[1e-12, 0.01, 0.01])
sys.exit(0 if agree else "They differ by more than the bootstrap's noise.")
