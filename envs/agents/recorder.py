"""Answers the requests of one episode with a sampler, and records their token ids."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import blake2b

from tensordict import TensorDict

from rlmods.chat.escaping import escape_special_tokens
from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History
from rlmods.chat.messages import Message
from rlmods.chat.reasoning import get_reasoning
from rlmods.core.batch import TOKEN_KEYS, append_tokens, create_empty_row
from rlmods.core.sampler import Sampler, Sampling
from rlmods.core.token_records import get_row_records
from rlmods.envs.agents.protocol import APIError, ChatRequest, ChatResponse, ContextLengthError, FinishReason
from rlmods.envs.agents.streaming import StreamingTurnSampler, remove_prefill
from rlmods.envs.agents.turn_tree import Branch, Turn, TurnTree, get_call_ids
from rlmods.envs.incremental_chat import IncrementalChat
from rlmods.utils.errors import InputError
from rlmods.utils.seeds import derive_seed

_MAX_CHARACTERS_PER_TOKEN = 128
"""A request with more text than this for each token of the context is refused without being tokenized."""
_CALL_INDEX_LIMIT = 100_000
"""A call id has five digits, since some templates require nine characters."""


class Recorder:
    """Samples a completion for each request. A request that contains an earlier completion reuses its token ids.

    Args:
        sampler: Generates the completions.
        context_limit: The maximum number of tokens of a prompt and its completion.
        template_kwargs: Variables for the chat template, which override those of a request.
        group_id: Identifies the episodes whose prompts are likely to share a prefix.
    """

    def __init__(
        self,
        sampler: Sampler,
        context_limit: int | None,
        template_kwargs: Mapping[str, object],
        group_id: int | None = None,
    ) -> None:
        self.tree = TurnTree()
        self.metrics = TensorDict()
        """The reasoning metrics, accumulated over all turns."""
        self.completion_lengths: list[int] = []
        self.is_truncated = False
        """Whether the last completion reached its length limit."""
        self.call_count = 0
        self.prompt_counts: Counter[str] = Counter()
        """How often each prompt has been requested, by its digest."""
        self._sampler = sampler
        self._format = get_chat_format(sampler.tokenizer)
        self._context_limit = context_limit
        self._template_kwargs = dict(template_kwargs)
        self._group_id = group_id
        self._conversations = ExitStack()

    async def complete(
        self, request: ChatRequest, sampling: Sampling, on_progress: Callable[[ChatResponse], None] | None = None
    ) -> ChatResponse:
        """Sample and record the completion of `request`. An invalid request raises `APIError`.

        The seed derives from `sampling.seed`, the prompt and the number of earlier requests with that prompt. It is
        thus independent of the order in which different requests arrive.
        """
        history = request.history.with_messages(request.history.messages)
        history.chat_template_kwargs |= self._template_kwargs
        parent, matched_count = self.tree.find_parent(history)
        prefill = history[-1] if history.has_prefill else None
        new_messages = history.messages[matched_count : -1 if prefill else None]
        try:
            self._check_request(history, new_messages)
            escaped_messages = list(map(self._escape_message, new_messages))
            earlier_messages = _restore_messages(parent, history) if parent else []
            prompt = history.with_messages([*earlier_messages, *escaped_messages, *filter(None, [prefill])])
            chat = parent.branch.chat if parent and parent.branch else IncrementalChat(self._sampler)
            row, reused_length = self._tokenize(prompt, parent, len(earlier_messages), chat)
            sampling = self._derive_sampling(request, sampling, row)
        except InputError as error:
            raise APIError(str(error)) from error

        if parent and parent.branch:
            branch, parent.branch = parent.branch, None
        else:
            branch = Branch(chat, self._conversations.enter_context(self._sampler.conversation(self._group_id)))
        sampling = replace(sampling, conversation=branch.conversation)
        prompt_length = len(row["tokens"])
        row.set_non_tensor("history", prompt).set("metrics", self.metrics)
        if on_progress:
            await StreamingTurnSampler(self._sampler, row, sampling, on_progress).sample_turn()
        else:
            await self._sampler.sample_turn(row, sampling)

        self.is_truncated = bool(row["truncated"])
        self.completion_lengths.append(int(row["action_mask"].numpy()[prompt_length:].sum()))
        completion = self._parse_tool_calls(request, prompt)
        turn = Turn(
            parent=parent,
            request=history.with_messages(new_messages),
            completion=completion,
            escaped_messages=[*escaped_messages, self._escape_message(completion)],
            segment={key: row[key][reused_length:].clone() for key in TOKEN_KEYS},
            records={
                key: record.slice_tokens(reused_length, record.token_count)
                for key, record in get_row_records(row).items()
            },
            extends_parent=reused_length > 0,
            # An encoder re-reads the whole chat, and a template may render a prefill differently from a whole turn.
            is_extensible=self._sampler.model_type == "causal" and not prefill,
            branch=branch,
        )
        self.tree.add(turn)
        return self._build_response(request, remove_prefill(completion, prefill), row, prompt_length)

    def release_cache(self) -> None:
        """Let the sampler free the KV cache of the recorded turns."""
        self._conversations.close()

    def _check_request(self, history: History, new_messages: list[Message]) -> None:
        self._format.check_template_kwargs(history.chat_template_kwargs)
        if history.tools:
            self._format.check_round_trip(uses_tools=True)
        if history.has_prefill and self._sampler.model_type != "causal":
            raise InputError("An encoder-decoder cannot continue the assistant's message that ends the prompt.")
        min_token_count = sum(len(message["content"]) for message in history) // _MAX_CHARACTERS_PER_TOKEN
        self._check_prompt_length(min_token_count)
        for image in history.with_messages(new_messages).images:
            image.open()  # In the engine, a decoding error would fail the requests of all episodes.

    def _check_prompt_length(self, token_count: int) -> None:
        if self._context_limit and token_count >= self._context_limit:
            raise ContextLengthError(token_count, self._context_limit)

    def _escape_message(self, message: Message) -> Message:
        """Escape special tokens, since any message may echo the output of the model or of a tool."""
        text_keys = message.keys() & {"content", "reasoning_content"}
        return message | {key: escape_special_tokens(message[key], self._sampler.tokenizer) for key in text_keys}

    def _tokenize(
        self, prompt: History, parent: Turn | None, earlier_count: int, chat: IncrementalChat
    ) -> tuple[TensorDict, int]:
        """Return a row with the tokens of `prompt`, and the number of them that are reused from `parent`."""
        if parent and parent.is_extensible:
            chat.record_completion(prompt.with_messages(prompt.messages[:earlier_count]))
            continuation = chat.compute_continuation(prompt, int(parent.segment["tokens"][-1]))
            if continuation is not None:
                row = parent.concatenate_segments()
                reused_length = len(row["tokens"])
                append_tokens(row, continuation)
                return row, reused_length
        row = create_empty_row()
        append_tokens(row, prompt.prompt_tokens(self._sampler.tokenizer))
        return row, 0

    def _derive_sampling(self, request: ChatRequest, sampling: Sampling, row: TensorDict) -> Sampling:
        tokens = row["tokens"].numpy()
        self._check_prompt_length(len(tokens))
        remaining_tokens = (self._context_limit or math.inf) - len(tokens)
        max_new_tokens = int(min(sampling.max_new_tokens, request.max_tokens or math.inf, remaining_tokens))
        digest = blake2b(tokens.tobytes(), digest_size=16).hexdigest()
        seed = derive_seed(sampling.seed or 0, digest, self.prompt_counts[digest])
        self.prompt_counts[digest] += 1
        return replace(sampling, max_new_tokens=max_new_tokens, stop=(*sampling.stop, *request.stop), seed=seed)

    def _parse_tool_calls(self, request: ChatRequest, history: History) -> Message:
        """Return the last message of `history` with its calls parsed. Malformed or truncated calls stay text."""
        message = history[-1]
        if not (history.tools and request.allows_tool_calls) or self.is_truncated:
            return message
        first_index = max(self.call_count, sum(len(get_call_ids(message)) for message in history))
        with suppress(ValueError):
            message = self._format.parse_tool_calls(message, history.tools, first_index % _CALL_INDEX_LIMIT)
        if "tool_calls" in message and not request.allows_parallel_calls:
            del message["tool_calls"][1:]
        self.call_count = first_index + len(get_call_ids(message))
        return message

    def _build_response(
        self, request: ChatRequest, message: Message, row: TensorDict, prompt_length: int
    ) -> ChatResponse:
        tokens = row["tokens"].numpy()[prompt_length:]
        text = self._sampler.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) if request.stop else ""
        stop_sequence = min((stop for stop in request.stop if stop in text), key=text.find, default=None)
        finish_reason: FinishReason = "length" if self.is_truncated else "end"
        if "tool_calls" in message:
            finish_reason, stop_sequence = "tool_calls", None
        elif stop_sequence:
            finish_reason = "stop_sequence"
        return ChatResponse(
            content=message["content"],
            reasoning=get_reasoning(message),
            tool_calls=message.get("tool_calls", ()),
            finish_reason=finish_reason,
            stop_sequence=stop_sequence,
            prompt_tokens=prompt_length,
            completion_tokens=len(tokens),
        )


def _restore_messages(parent: Turn, history: History) -> list[Message]:
    """Return the recorded messages up to `parent`, with the call ids of `history`, to which its tool results refer."""
    messages = parent.get_history().messages
    for index, (recorded, received) in enumerate(zip(messages, history, strict=False)):
        if "tool_calls" in recorded and get_call_ids(recorded) != get_call_ids(received):
            pairs = zip(recorded["tool_calls"], get_call_ids(received), strict=True)
            messages[index] = recorded | {"tool_calls": [call | {"id": call_id} for call, call_id in pairs]}
    return messages
