"""Collectors and replay buffers, which supply a learner with batches, and the updaters that sync its weights."""

from rlmods.collectors.async_collector import AsyncCollector
from rlmods.collectors.buffer import ReplayBuffer
from rlmods.collectors.collector import Collector
from rlmods.collectors.dataset import DatasetCollector
from rlmods.collectors.dynamic_sampling import has_signal
from rlmods.collectors.episode_metrics import summarize
from rlmods.collectors.gym import GymCollector, evaluate_control
from rlmods.collectors.offline_dataset import Examples
from rlmods.weight_sync.updater import VLLMUpdater, WeightUpdater

__all__ = [
    "AsyncCollector",
    "Collector",
    "DatasetCollector",
    "Examples",
    "GymCollector",
    "ReplayBuffer",
    "VLLMUpdater",
    "WeightUpdater",
    "evaluate_control",
    "has_signal",
    "summarize",
]
