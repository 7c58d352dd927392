"""Requests to one vLLM engine, which continue across the pauses for weight syncs."""

import asyncio
import itertools
import multiprocessing
import os
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, nullcontext
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from rlmods.core.sampler import Reply, Sampling
from rlmods.inference.vllm.completion import CompletionBuilder
from rlmods.inference.vllm.crash_log import CrashLog
from rlmods.utils.errors import WorkerLost

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm import RequestOutput, SamplingParams
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.lora.request import LoRARequest

_ABORT_POLL_SECONDS = 0.005


class VLLMEngine:
    """A wrapper of vLLM's `AsyncLLM`. It must be created and used on one event loop.

    Args:
        arguments: The result of `build_engine_arguments`.
        tokenizer: Decodes completions to find stop strings.
        get_version: Returns the policy version of the weights, or raises if they must not be used.
    """

    def __init__(
        self, arguments: AsyncEngineArgs, tokenizer: PreTrainedTokenizerBase, get_version: Callable[[], int]
    ) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM

        self._crash_log = CrashLog()
        other_processes = set(multiprocessing.active_children())
        try:
            with _configure_spawn(self._crash_log.environment):
                self.llm = AsyncLLM.from_engine_args(arguments)
        except RuntimeError as error:
            raise RuntimeError(f"vLLM's engine failed to start. {self._crash_log.find_cause() or error}") from error
        self._processes = set(multiprocessing.active_children()) - other_processes
        self.tokens_prefilled = 0
        self.reports_routing: bool = self.llm.vllm_config.aux_output_config.enable_return_routed_experts
        self._vocabulary_size: int = self.llm.model_config.get_vocab_size()
        self._tokenizer = tokenizer
        self._get_version = get_version
        self._lora_request: LoRARequest | None = None
        self._request_ids = map(str, itertools.count())
        self._running_request_ids: set[str] = set()
        self._accepts_requests = asyncio.Event()
        self._accepts_requests.set()
        self._scoring_lock = asyncio.Lock()

    @cached_property
    def crash_message(self) -> str:
        """The error message for a dead engine, with the cause that its processes logged."""
        cause = self._crash_log.find_cause(self._processes)
        return f"vLLM's engine has died. {cause or 'It logged no exception.'}"

    async def run_checked[T](self, awaitable: Awaitable[T]) -> T:
        """Return the result of `awaitable`. If it fails because the engine is dead, raise `WorkerLost`."""
        from vllm.v1.engine.exceptions import EngineDeadError

        try:
            return await awaitable
        except Exception as error:
            if isinstance(error, EngineDeadError) or self.llm.errored:
                raise WorkerLost(self.crash_message) from error
            raise

    async def sample(
        self, prompt: list[int], sampling: Sampling, on_token: Callable[[Reply], object] | None = None
    ) -> Reply:
        """Sample one completion, and pass each token to `on_token`. `sampling.end_tokens` includes the model's.

        A pause aborts vLLM's request. The completion continues in a new request, so each token has a known version.
        """
        builder = CompletionBuilder(len(prompt), sampling, self._tokenizer, self.reports_routing, on_token)
        while not builder.has_ended:
            while not self._accepts_requests.is_set():
                await self._accepts_requests.wait()
            await self._run_request(prompt + builder.completion.tokens, builder)
        return builder.finish()

    async def score_tokens(self, tokens: list[int]) -> list[float]:
        """Return the log-prob of each token except the first. This also works while the engine is paused."""
        from vllm import SamplingParams

        # vLLM must sample one token, so its context must hold `len(tokens) + 1`.
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, temperature=0)
        # The CPU kernel for LoRA on the output layer crashes on prompt log-probs in a batch of several requests.
        async with self._scoring_lock if self._lora_request and not torch.cuda.is_available() else nullcontext():
            outputs = [output async for output in self._generate_outputs(tokens, params, next(self._request_ids))]
        log_probs = outputs[-1].prompt_logprobs
        return [log_probs[position][tokens[position]].logprob for position in range(1, len(tokens))]

    async def pause(self) -> None:
        """Abort the running requests, block new ones, and reset the prefix cache."""
        self._accepts_requests.clear()
        while self._running_request_ids:  # A request that has not reached the engine yet needs another abort.
            await self.llm.abort(list(self._running_request_ids))
            await asyncio.sleep(_ABORT_POLL_SECONDS)
        if not await self.llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM did not reset its prefix cache.")

    async def resume(self) -> None:
        self._accepts_requests.set()

    async def set_adapter(self, directory: str | None) -> None:
        """Apply the LoRA adapter in `directory`, or no adapter, to subsequent requests."""
        from vllm.lora.request import LoRARequest

        lora_id = 1
        if self._lora_request:
            await self.llm.remove_lora(self._lora_request.lora_int_id)
            lora_id += self._lora_request.lora_int_id  # vLLM caches adapters by id.
        self._lora_request = LoRARequest(f"policy-{lora_id}", lora_id, directory) if directory else None

    async def _run_request(self, prompt: list[int], builder: CompletionBuilder) -> None:
        """Pass the outputs of one request to `builder`, until the completion ends or `pause` aborts the request."""
        version = self._get_version()
        params = builder.build_params(self._vocabulary_size)
        request_id = next(self._request_ids)
        self._running_request_ids.add(request_id)
        is_prefill_counted = False
        try:
            async with aclosing(self._generate_outputs(prompt, params, request_id)) as outputs:
                async for output in outputs:
                    if output.outputs[0].token_ids and not is_prefill_counted:
                        self.tokens_prefilled += len(prompt) - (output.num_cached_tokens or 0)
                        is_prefill_counted = True
                    builder.add_output(output.outputs[0], version)
                    if builder.has_ended and (output.finished or not builder.records_routing):
                        return
                    if builder.has_ended:  # At a stop string. Only a request's final output has its routing.
                        await self.llm.abort(request_id)
        finally:
            self._running_request_ids.discard(request_id)

    def _generate_outputs(
        self, prompt: Sequence[int], params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput]:
        inputs = {"type": "token", "prompt_token_ids": prompt}
        return self.llm.generate(inputs, params, request_id, lora_request=self._lora_request)


@contextmanager
def _configure_spawn(environment: Mapping[str, str]) -> Iterator[None]:
    """Give the processes spawned in the block the variables in `environment`, and then restore `os.environ`.

    Also keep them from importing the main script, which may have no `__main__` guard.
    """
    main_module = sys.modules["__main__"]
    original_environment = dict(os.environ)
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.update(environment)
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        os.environ.clear()
        os.environ.update(original_environment)
