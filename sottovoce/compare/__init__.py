"""Sweeps and ablations: variants of one study, and baselines, on the same folds."""
