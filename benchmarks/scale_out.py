"""Measures the overhead of the vLLM wrapper, of routing and of the controller. It needs vLLM, as in .venv-vllm."""

import argparse
import os
import time
from itertools import islice
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch

from rlmods import AsyncVLLM, Replicas, Sampling, VLLMWrapper
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue, Reward
from rlmods.testing import ScriptedSampler, tiny_model, tiny_tokenizer
from rlmods.utils.concurrency import gather, run_blocking

NEW_TOKENS, ROUNDS = 32, 5


def measure_throughput(model):
    """Sample 8 x 8 completions through the wrapper and through vLLM's `LLM`, with equal options and seeds."""
    from vllm import LLM, SamplingParams

    wrapper = VLLMWrapper(model, cache_gb=1)
    wrapper.end_tokens = frozenset()
    options = {"dtype": "bfloat16" if torch.cuda.is_available() else "float32", "kv_cache_memory_bytes": 10**9}
    if not torch.cuda.is_available():
        options |= {"enforce_eager": True, "enable_chunked_prefill": False, "gpu_memory_utilization": 0.1}
    llm = LLM(model, logprobs_mode="processed_logprobs", generation_config="vllm", skip_tokenizer_init=True, **options)

    def sample_with_wrapper(prompts):
        settings = [Sampling(NEW_TOKENS, seed=seed) for seed in range(len(prompts))]
        return [
            completion.tokens
            for completion in run_blocking(gather(map(wrapper.sample, prompts, settings, strict=True)))
        ]

    def sample_with_vllm(prompts):
        fixed = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0, "detokenize": False}
        settings = [SamplingParams(seed=seed, **fixed) for seed in range(len(prompts))]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    rates, rng = {sample_with_vllm: [], sample_with_wrapper: []}, Random(0)
    for _ in range(1 + ROUNDS):
        prompts = [prompt for prompt in [rng.choices(range(100, 250), k=32) for _ in range(8)] for _ in range(8)]
        for library, samples in rates.items():
            started, completions = time.perf_counter(), library(prompts)
            samples.append(sum(map(len, completions)) / (time.perf_counter() - started))
    vllm_rate, wrapper_rate = (median(samples[1:]) for samples in rates.values())
    print(f"Tokens per second: vLLM {vllm_rate:.0f}, VLLMWrapper {wrapper_rate:.0f} ({wrapper_rate / vllm_rate:.0%}).")
    wrapper.close()


def measure_routing(_):
    """Count the prefill of 8 x 8 episodes on 4 replicas: 500 prompt tokens, and 4 turns of 100 distinct tokens."""

    def generate_user_turns(episode):
        rng = Random(int(episode["episode_id"]))
        for _ in range(4):
            yield "".join(rng.choices("0123456789", k=100))

    with TemporaryDirectory() as directory:
        tiny_model(hidden_size=128, max_position_embeddings=4096).save_pretrained(directory)
        tiny_tokenizer().save_pretrained(directory)
        with AsyncVLLM.from_pretrained(directory, 4, cache_gb=0.2, block_size=32) as sampler:
            for rule in ["round_robin", "requests", "cache", "prefix"]:
                sampler.routing, before, rng = rule, sampler.tokens_prefilled, Random(rule)
                env = ChatEnv(
                    ["".join(rng.choices("abcdef", k=500)) for _ in range(8)], [Dialogue(generate_user_turns)]
                )
                (batch,) = Collector(env, sampler, stop=list("abcdefghijklmnopqrstuvwxyz"))
                turns = batch["turns"].float().mean()
                print(f"{rule}: {sampler.tokens_prefilled - before:,} tokens prefilled, in {turns:.1f} turns each.")


def measure_controller(_):
    """Measure the controller's CPU time for steps of 1,000 episodes on 2 scripted replicas."""
    env = ChatEnv(list(map(str, range(12_500))), [Reward(lambda completions: list(map(len, completions)))])
    with Replicas(lambda _: ScriptedSampler("It is 4."), 2, device="cpu") as sampler:
        batches, episodes, started = iter(Collector(env, sampler, prompts_per_step=125)), 0, time.process_time()
        for steps in (1, 9, 90):
            episodes += sum(map(len, islice(batches, steps)))
            print(f"{episodes:,} episodes: {1000 * (time.process_time() - started) / episodes:.2f} ms each.")


if __name__ == "__main__":
    benchmarks = {"throughput": measure_throughput, "routing": measure_routing, "controller": measure_controller}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for throughput")
    arguments = parser.parse_args()
    if arguments.benchmark != "throughput":
        os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 4}'  # Four replicas of a tiny model fit on fewer cores.
    benchmarks[arguments.benchmark](arguments.model)
