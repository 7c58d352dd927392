"""The thread that runs a vLLM engine's event loop."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from rlmods.inference.vllm.engine import VLLMEngine
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm.engine.arg_utils import AsyncEngineArgs

_CANCEL_TIMEOUT_SECONDS = 2


class EngineThread:
    """Run a `VLLMEngine` on a dedicated event loop. The engine is bound to one loop, and requests come from any.

    The arguments are those of `VLLMEngine`. Garbage collection of this object shuts the engine down.
    """

    def __init__(
        self, arguments: AsyncEngineArgs, tokenizer: PreTrainedTokenizerBase, get_version: Callable[[], int]
    ) -> None:
        async def create_engine() -> VLLMEngine:
            return VLLMEngine(arguments, tokenizer, get_version)

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="rlmods-vllm", daemon=True).start()
        try:
            self.engine = asyncio.run_coroutine_threadsafe(create_engine(), self._loop).result()
        except Exception:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise
        self._finalizer = weakref.finalize(self, _shut_down_engine, self.engine, self._loop)

    def submit[T](self, coroutine: Coroutine[object, None, T]) -> Future[T]:
        """Schedule `coroutine` on the engine's loop. The future raises `WorkerLost` if the engine has died."""
        if not self._finalizer.alive:
            coroutine.close()
            raise InputError("This sampler has been closed.")
        return asyncio.run_coroutine_threadsafe(self.engine.run_checked(coroutine), self._loop)

    def run[T](self, coroutine: Coroutine[object, None, T]) -> T:
        """Run `coroutine` on the engine's loop, and block until it returns."""
        return self.submit(coroutine).result()

    def close(self) -> None:
        self._finalizer()


def _shut_down_engine(engine: VLLMEngine, loop: asyncio.AbstractEventLoop) -> None:
    # Cancel the loop's tasks first. Otherwise they would log the shutdown as a crash.
    with suppress(TimeoutError):  # Garbage collection may call this function on the loop's own thread.
        asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), loop).result(_CANCEL_TIMEOUT_SECONDS)
    engine.llm.shutdown()
    engine.llm.shutdown = lambda: None  # vLLM's finalizer calls it again, which fails during interpreter exit.
    loop.call_soon_threadsafe(loop.stop)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
