"""The class that vLLM mixes into each of its workers, as `worker_extension_cls`."""

from vllm.platforms import current_platform

from rlmods.inference.vllm.crash_log import install_crash_handler
from rlmods.weight_sync.vllm_kernel_checksums import record_cpu_packing
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

install_crash_handler()  # vLLM imports this module in each worker, before it loads the model.
if current_platform.is_cpu():
    record_cpu_packing()


class WorkerExtension(WeightSyncExtension):
    """The weight sync methods, in a module whose import also installs the hooks above."""
