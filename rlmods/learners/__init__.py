"""Learners turn batches into optimizer steps."""
