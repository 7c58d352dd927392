"""The trainer, and the builders of its components."""
