"""Adapters between synchronous code and asyncio, which stay responsive when user code blocks an event loop."""

from rlmods.utils.concurrency.blocking import BackgroundLoop, run_blocking
from rlmods.utils.concurrency.event_loop import CANCEL_TIMEOUT_SECONDS, EventLoop
from rlmods.utils.concurrency.primitives import AsyncBatcher, PerLoopSemaphore, gather, maybe_await, run_in_thread

__all__ = [
    "CANCEL_TIMEOUT_SECONDS",
    "AsyncBatcher",
    "BackgroundLoop",
    "EventLoop",
    "PerLoopSemaphore",
    "gather",
    "maybe_await",
    "run_blocking",
    "run_in_thread",
]
