"""Syncs from a `RayLearner` to `Replicas`, in which the controller only forwards references."""

import os
import signal
from functools import partial

import pytest
import ray
import torch

from rlmods import LearnerLost, RayLearner, Replicas
from rlmods.collectors import WeightUpdater
from rlmods.objectives import GRPOLoss
from rlmods.testing import tiny_policy
from rlmods.weight_sync import export


def test_weights_bypass_the_controller_and_a_dead_owner_raises_learner_lost(cluster, monkeypatch):
    worker = ray._private.worker.global_worker
    deserialize_objects = worker.deserialize_objects
    received_sizes = []

    def record_sizes(serialized_objects, *args, **kwargs):
        received_sizes.extend(item.data.size for item in serialized_objects if item.data)
        return deserialize_objects(serialized_objects, *args, **kwargs)

    with (
        Replicas(lambda index: tiny_policy(seed=1), timeout=60) as sampler,
        RayLearner(tiny_policy, GRPOLoss(), partial(torch.optim.SGD, lr=0.1), timeout=60) as learner,
    ):
        learner.run_on_workers(lambda _: setattr(export, "BUCKET_BYTES", 2**16))
        monkeypatch.setattr(worker, "deserialize_objects", record_sizes)
        WeightUpdater(sampler)(learner)
        sync_bytes = sum(received_sizes)
        received_sizes.clear()
        file_sizes = [len(content) for _, content in learner.iter_weight_files("wrapper", torch.float32)]
        assert len(file_sizes) > 1
        assert sum(received_sizes) > sum(file_sizes) > 10 * sync_bytes

        [worker_pid] = learner.run_on_workers(lambda _: os.getpid())
        receive_remote = sampler.receive_remote

        def receive_from_dead_owner(name, file):
            os.kill(worker_pid, signal.SIGKILL)
            receive_remote(name, file)

        monkeypatch.setattr(sampler, "receive_remote", receive_from_dead_owner)
        with pytest.raises(LearnerLost):
            WeightUpdater(sampler)(learner)
        monkeypatch.undo()
        assert sampler.live_replicas == [0]
        learner.recover()
        WeightUpdater(sampler)(learner)
        sampler.generate("a", max_new_tokens=1)
