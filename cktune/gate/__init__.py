"""Regression gates: baselines, and the verdicts on today's kernels."""
