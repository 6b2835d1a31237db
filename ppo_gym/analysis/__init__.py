"""Ways to look at what was trained: comparisons, plots, traces and videos."""
