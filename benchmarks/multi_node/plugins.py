"""The reward and the callback of the multi-node run. They record on which nodes the components run."""

import json
import os
import socket
import tempfile
import time
from pathlib import Path

import ray

_PROBE_TIMEOUT_SECONDS = 120


def append_event(**event):
    with Path("events.jsonl").open("a") as file:
        file.write(json.dumps(event | {"time": time.time()}) + "\n")


def describe_host(_=None):
    """Return what the calling process sees of its host. Each node has one marker in its temporary directory."""
    return {
        "name": socket.gethostname(),
        "address": ray.util.get_node_ip_address(),
        "network": os.stat("/proc/self/ns/net").st_ino,  # noqa: PTH116
        "markers": [path.stem for path in Path(tempfile.gettempdir()).glob("*.marker")],
    }


def count_lowercase(completions):
    append_event(kind="reward", host=describe_host())
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


def record_step(trainer, metrics):
    sampler = trainer.sampler
    references = [sampler.handles[index].__ray_call__.remote(describe_host) for index in sampler.live_replicas]
    replica_hosts = []
    for reference in references:
        try:
            replica_hosts.append(ray.get(reference, timeout=_PROBE_TIMEOUT_SECONDS))
        except ray.exceptions.RayActorError:  # The fault has occurred since the last weight sync.
            continue
    learner_hosts = trainer.learner.run_on_workers(describe_host)
    append_event(kind="step", step=metrics["step"], sampler=replica_hosts, learner=learner_hosts)


def shorten_timeouts(trainer, metrics):
    """Apply a timeout that would be too short for loading the models."""
    trainer.sampler.timeout = trainer.learner.timeout = float(os.environ["SHORT_TIMEOUT_SECONDS"])
