"""Samplers, learners and environments on Ray. One controller process drives them all."""

from rlmods.utils.errors import require_extra

with require_extra("ray"):
    import ray  # noqa: F401
