"""Stops all ranks at the same collective call when one of them fails, so that none is left waiting."""

import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

# Private API: FSDP's default collectives. They can go when `torch.distributed.fsdp` exports them.
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from rlmods.distributed.process_group import DistributedGroup


class _PeerFailure(Exception):
    """Unwinds a rank that has not failed itself."""


class FailureBarrier:
    """Before each guarded collective call, all ranks all-reduce a failure flag on the host.

    A rank that fails sets the flag in one more all-reduce, which pairs with the next one of every other rank.

    Args:
        is_enabled: False if the block also makes collective calls that cannot be guarded. Errors then stay local.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._world = DistributedGroup(dist.group.WORLD)
        self._is_active = False

    def guard_collectives(self, unit: FSDPModule) -> None:
        """Guard the all-gather and the reduce-scatter of an FSDP unit."""
        unit.set_custom_all_gather(_GuardedAllGather(self.check_ranks))
        unit.set_custom_reduce_scatter(_GuardedReduceScatter(self.check_ranks))

    def all_gather[T](self, local_value: T) -> list[T]:
        """Return each rank's `local_value`. This is a guarded collective call."""
        self.check_ranks()
        return self._world.all_gather(local_value)

    def check_ranks(self) -> None:
        """Within `propagate_errors`, leave the block if another rank has failed."""
        if self._is_active and _all_reduce_flag(False):
            raise _PeerFailure

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """If the block fails on any rank, raise the error of the lowest such rank on all of them.

        All collective calls in the block must be guarded.
        """
        local_error = None
        self._is_active = self.is_enabled
        try:
            yield
            self.check_ranks()
            return
        except _PeerFailure:
            pass
        except Exception as error:
            if not self.is_enabled or _is_communication_error(error):
                raise
            _all_reduce_flag(True)
            local_error = error
        finally:
            self._is_active = False
        reports = self._world.all_gather(local_error and _serialize_error(local_error))
        rank, (payload, trace) = next((rank, report) for rank, report in enumerate(reports) if report)
        if local_error is None or rank != self._world.rank:
            local_error = pickle.loads(payload)
            local_error.add_note(f"Raised on rank {rank}:\n{trace}")
        raise local_error from local_error.__cause__


class _GuardedAllGather(DefaultAllGather):
    def __init__(self, check_ranks: Callable[[], None]) -> None:
        self._check_ranks = check_ranks

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        self._check_ranks()
        return super().__call__(output_tensor, input_tensor, group, async_op)


class _GuardedReduceScatter(DefaultReduceScatter):
    def __init__(self, check_ranks: Callable[[], None]) -> None:
        self._check_ranks = check_ranks

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp | dist.ReduceOp.RedOpType,
        async_op: bool = False,
    ) -> dist.Work | None:
        self._check_ranks()
        return super().__call__(output_tensor, input_tensor, group, op, async_op)


def _all_reduce_flag(is_set: bool) -> bool:
    """Return whether any rank's flag is set. The tensor is on the host, so this does not wait for the device."""
    flag = torch.tensor([int(is_set)], device="cpu")
    dist.all_reduce(flag)
    return bool(flag)


def _is_communication_error(error: Exception) -> bool:
    """Return whether a collective call failed. Another one would then wait for a rank that is gone."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error)) is not None
    )


def _serialize_error(error: Exception) -> tuple[bytes, str]:
    """Return the pickled error and its traceback. An error that pickle cannot restore becomes a `RuntimeError`."""
    try:
        payload = pickle.dumps(error)
        pickle.loads(payload)
    except Exception:  # A user's exception class may be local, or have any constructor.
        payload = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return payload, "".join(traceback.format_exception(error))
