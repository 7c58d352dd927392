"""Hyperparameter sweeps. Each trial runs in a subprocess, so this package does not import torch."""
