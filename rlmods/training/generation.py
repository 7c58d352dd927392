"""Text generation by transformers' `generate`, with a run's sampling options as its defaults."""

from collections.abc import Mapping

import torch

from rlmods.chat.history import History
from rlmods.chat.reasoning import get_completion
from rlmods.config.schema import Config
from rlmods.core.batch import append_tokens
from rlmods.core.sampler import Sampling, start_episode
from rlmods.core.turn_sampler import TurnSampler
from rlmods.inference.wrapper import TransformersWrapper


def generate_with_transformers(
    policy: TransformersWrapper, history: History, config: Config, overrides: Mapping[str, object]
) -> list[str]:
    """Return the completions of `history`. `overrides` are keyword arguments of transformers' `generate`."""
    prompt = torch.tensor([history.prompt_tokens(policy.tokenizer)], device=policy.model.device)
    arguments = {
        "input_ids": prompt,
        "attention_mask": torch.ones_like(prompt),
        **_get_default_arguments(policy, config, overrides),
        **overrides,
    }
    output = policy.transformers_generate(**arguments)
    completion_start = prompt.shape[1] if policy.model_type == "causal" else 1
    completions = []
    for tokens in output[:, completion_start:].tolist():
        episode = start_episode(history, Sampling(), 0, 0, 0)
        append_tokens(episode, prompt[0].tolist())
        completions.append(get_completion(TurnSampler(policy, episode, Sampling()).parse_tokens(tokens)))
    return completions


def _get_default_arguments(
    policy: TransformersWrapper, config: Config, overrides: Mapping[str, object]
) -> dict[str, object]:
    """Return the training settings. They replace the checkpoint's generation config, which is often greedy."""
    arguments: dict[str, object] = {"repetition_penalty": 1.0, "eos_token_id": sorted(policy.end_tokens)}
    if "max_length" not in overrides:
        arguments["max_new_tokens"] = config.max_new_tokens
    if config.stop:
        arguments |= {"stop_strings": config.stop, "tokenizer": policy.tokenizer}
    if not overrides.get("do_sample", "num_beams" not in overrides and overrides.get("temperature") != 0):
        return arguments | {"do_sample": False}
    return arguments | {
        "do_sample": True,
        "temperature": config.temperature,
        "top_k": config.top_k or 0,
        "top_p": config.top_p,
    }
