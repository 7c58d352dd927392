"""The output directory of a run, with its metrics and checkpoints, and evaluation."""
