"""Weight synchronization from a learner to a sampler, and their colocation on one device.

`WeightUpdater` runs a sync. The learner exports its weights (`export`), the sender of the sampler's transport
delivers them (`senders`), the sampler loads them (`receiver`), and the two are compared (`verification`).

To add a transport, subclass `WeightSender` in this package, decorate it with `register_sender`, and import its module
here. Its name is then a valid `transfer`.
"""

from rlmods.weight_sync import vllm_senders  # noqa: F401  Registers "ipc" and "nccl".
