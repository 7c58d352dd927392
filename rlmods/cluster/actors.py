"""Connecting to Ray, placing actors on the cluster's devices, and sending user code to them."""

import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray import cloudpickle
from ray._private import ray_constants
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rlmods.utils.errors import InputError

RESTARTING_ASYNC_ACTOR = {"max_restarts": -1, "max_concurrency": 1_000_000}
"""The options of an actor that Ray always restarts, and whose concurrent calls it does not limit."""
_PLACEMENT_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 2
_CPUS_PER_ACTOR = 0.001  # Samplers, learners and environments wait for each other, so they share cores.


class DeviceAssignment(NamedTuple):
    """One device of a cluster. `gpu_id` is None for a CPU."""

    node_id: str
    gpu_id: str | None


def connect_to_ray() -> None:
    """Connect to the cluster at `RAY_ADDRESS`. If that is not set, start a local one that listens on loopback."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address := os.environ.get("RAY_ADDRESS"):
        ray.init(address, logging_level="warning")
        return
    # Ray has no public option for loopback. It has already read this variable in this process, but not in its children.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init("local", include_dashboard=False, logging_level="warning")


def resolve_device_type(device: str | None) -> str:
    """Return `device`. If it is None, return "cuda" if the cluster has a GPU, and otherwise "cpu"."""
    connect_to_ray()
    return device or ("cuda" if ray.cluster_resources().get("GPU") else "cpu")


def check_resources(device_count: int, device: str, component_name: str) -> None:
    """Raise `InputError` if the cluster has fewer than `device_count` GPUs, or CPU cores with `device="cpu"`."""
    resource = "GPU" if device == "cuda" else "CPU"
    total = int(ray.cluster_resources().get(resource, 0))
    if device_count > total:
        raise InputError(f"{component_name} needs {device_count} {resource}s, but the cluster has {total}.")


class ActorGroup:
    """Actors of one class, and the devices that are reserved for them until `close` or garbage collection.

    Args:
        count: The number of actors.
        device: "cpu" or "cuda".
        component: "learner", "sampler" or "environment". Nodes with the label `rlmods/<component>=false` are not used.
        devices_per_actor: The number of devices that each actor reserves, on one node.
        colocate_with: A function that returns one device for each actor, which another group has reserved. If it is
            given, none is reserved. Each `start` calls it, because that group may have moved to other nodes.
    """

    def __init__(
        self,
        count: int,
        device: str,
        component: str,
        devices_per_actor: int = 1,
        colocate_with: Callable[[], Sequence[DeviceAssignment]] | None = None,
    ) -> None:
        connect_to_ray()
        self.handles: list[ActorHandle] = []
        self._count = count
        self._component = component
        self._get_shared_devices = colocate_with
        self._devices_per_actor = devices_per_actor
        self._gpus_per_actor = devices_per_actor if device == "cuda" else 0
        self._placement_group: PlacementGroup | None = None
        if colocate_with is None:
            check_resources(count * devices_per_actor, device, f"The {component}")
            self._placement_group = placement_group(
                [{"CPU": _CPUS_PER_ACTOR, "GPU": self._gpus_per_actor}] * count,
                # An actor reserves almost no CPU, so PACK would put any number of CPU actors on one node.
                strategy="PACK" if device == "cuda" else "SPREAD",
                bundle_label_selector=[{f"rlmods/{component}": "!false"}] * count,
            )
        job_id = ray.get_runtime_context().get_job_id()
        self._finalizer = weakref.finalize(self, _release_resources, self.handles, self._placement_group, job_id)
        if self._placement_group and not self._placement_group.wait(_PLACEMENT_TIMEOUT_SECONDS):
            self.close()
            raise InputError(self._describe_shortage())

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def start(self, actor_class: type, get_arguments: Callable[[int], tuple[object, ...]], **options: object) -> None:
        """Replace any running actors by new ones. `get_arguments(index)` returns a constructor's arguments."""
        self.kill()
        for index, placement in enumerate(self._get_placement_options()):
            remote_class = ray.remote(actor_class).options(num_cpus=0, **placement, **options)
            self.handles.append(remote_class.remote(*get_arguments(index)))

    def wait_until_started(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the actors. Raise `InputError` if the devices of a lost node are missing."""
        if self._placement_group is None:
            return
        references = [handle.__ray_ready__.remote() for handle in self.handles]
        deadline = time.monotonic() + timeout
        has_warned = False
        while references and time.monotonic() < deadline:
            _, references = ray.wait(references, num_returns=len(references), timeout=_POLL_SECONDS)
            if references and not has_warned and not self._placement_group.wait(_POLL_SECONDS):
                message = f"{self._describe_shortage()} Waiting up to timeout={timeout:g} seconds for a node to join."
                warnings.warn(message, stacklevel=1)
                has_warned = True
        if references and not self._placement_group.wait(_POLL_SECONDS):
            self.kill()
            raise InputError(f"{self._describe_shortage()} No node has joined within timeout={timeout:g} seconds.")

    def kill(self) -> None:
        """Terminate the actors. Their devices stay reserved."""
        _kill_actors(self.handles)

    def close(self) -> None:
        """Terminate the actors, and release their devices."""
        self._finalizer()

    def _describe_shortage(self) -> str:
        free_count = int(ray.available_resources().get("GPU", 0))
        return (
            f"The {self._component} needs {self._count} x {self._devices_per_actor} devices, each set on one live node "
            f"without the label rlmods/{self._component}=false, but the cluster lacks them"
            + (f": {free_count} GPUs are free." if self._gpus_per_actor else ".")
        )

    def _get_placement_options(self) -> list[dict[str, object]]:
        """Return the options of each actor."""
        environment = _build_environment(self._count)
        if self._get_shared_devices is None:
            return [
                {
                    "scheduling_strategy": PlacementGroupSchedulingStrategy(self._placement_group, index),
                    "num_gpus": self._gpus_per_actor,
                    "runtime_env": {"env_vars": environment},
                }
                for index in range(self._count)
            ]
        devices = self._get_shared_devices()
        if len(devices) != self._count:
            raise InputError(
                f"The {self._component} needs {self._count} devices, "
                f"but the sampler given as beside= has {len(devices)}."
            )
        environment["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"  # Or Ray hides the GPUs, as none is reserved.
        return [
            {
                "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
                "runtime_env": {"env_vars": environment | {"CUDA_VISIBLE_DEVICES": gpu_id or ""}},
            }
            for node_id, gpu_id in devices
        ]


def set_gloo_interface() -> None:
    """Default gloo to the interface that Ray uses. gloo would resolve the hostname, often to a loopback address."""
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def get_assigned_devices(cpu_device_count: int) -> list[DeviceAssignment]:
    """Return the calling actor's GPUs, or `cpu_device_count` CPU devices if it has none."""
    node_id = ray.get_runtime_context().get_node_id()
    gpus = [DeviceAssignment(node_id, str(gpu_id)) for gpu_id in ray.get_gpu_ids()]
    return gpus or [DeviceAssignment(node_id, None)] * cpu_device_count


def serialize(value: object, description: str) -> bytes:
    """Pickle `value` for a worker, with the working directory. `description` is the subject of the error message."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("_rlmods_plugin_"):  # A worker cannot import a user's `file.py:name`.
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((Path.cwd(), cloudpickle.dumps(value)))
    except Exception as error:
        raise InputError(
            f"{description} cannot be sent to a worker: {error}. Create the object that cannot be pickled on first use."
        ) from error


def deserialize(payload: bytes) -> Any:
    """Return the value from `serialize`, and change to the controller's working directory if this node has it."""
    working_directory, pickled_value = cloudpickle.loads(payload)
    if working_directory.is_dir():
        os.chdir(working_directory)
    return cloudpickle.loads(pickled_value)


def _build_environment(actor_count: int) -> dict[str, str]:
    """Return the environment variables of `actor_count` actors that divide the cluster's cores among them."""
    thread_count = max(1, int(ray.cluster_resources().get("CPU", 0)) // actor_count)
    node_cores = [int(node["Resources"].get("CPU", thread_count)) or 1 for node in ray.nodes()]
    environment = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(min(thread_count, *node_cores))),
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # A replica fetches weights on a thread, which Ray does not detect.
    }
    if ray.util.get_node_ip_address() == "127.0.0.1" and sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return environment


def _kill_actors(handles: list[ActorHandle]) -> None:
    while handles:
        ray.kill(handles.pop())


def _release_resources(handles: list[ActorHandle], group: PlacementGroup | None, job_id: str) -> None:
    """Terminate the actors and remove their placement group, unless the job that created them has ended."""
    if ray.is_initialized() and ray.get_runtime_context().get_job_id() == job_id:
        with suppress(RayError, ValueError):
            _kill_actors(handles)
            if group:
                remove_placement_group(group)
