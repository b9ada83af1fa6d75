"""Training runs, timed evaluation, SB3 baselines, comparisons and their reports."""
