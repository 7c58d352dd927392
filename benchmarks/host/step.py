"""Times `gpu_short` steps of the rlmods on `sys.path` with a model that costs nothing, and prints the seconds as JSON.

The model has no layers, no output head and 8 tokens, and the host code runs with a GPU's settings. What a CUDA graph
would replay is replaced by a constant. What remains is scheduling, episodes, rewards, batching, the loss and logging.
"""

import json
import random
import tempfile
import time
import zlib
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rlmods
from rlmods.core import micro_batches
from rlmods.testing import tiny_model

PROMPT_COUNT, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS, STEP_COUNT, VOCABULARY_SIZE = 32, 8, 150, 512, 8, 8


def run_free_head(hidden, *_):
    return hidden[:, 0]


def emulate_gpu_host() -> int:
    """Patch the current code, and return its micro-batch size for the 1.5B shape on an H100."""
    from rlmods.inference import engine_pool, model_runner
    from rlmods.kernels.selection import Kernels
    from rlmods.kernels.token_sampling import sample_tokens
    from rlmods.kernels.varlen_attention import VarlenTreeAttention
    from rlmods.models import backend

    scales = torch.tensor([[VOCABULARY_SIZE - 1.0], [-1.0]])

    class FreeGraphs:
        def __init__(self, device):
            self.clear, self.failure = lambda: None, None

        def run(self, function, inputs):
            return inputs[2] * scales  # A token and a log-prob from the uniform sample.

    kernels = Kernels(VarlenTreeAttention, lambda batch: None, partial(sample_tokens), run_free_head)
    backend.select_kernels = lambda workload: kernels
    model_runner.CUDAGraphCache = FreeGraphs
    engine_pool.SchedulerConfig = partial(engine_pool.SchedulerConfig, **engine_pool.GPU_SCHEDULING)
    engine_pool.PagedModelRunner = lambda *arguments: model_runner.PagedModelRunner(*arguments[:-1], True)
    return 12_288


def emulate_baseline_gpu_host() -> int:
    """The same for commit fac9754, whose graph ends at the logits."""
    from rlmods.models import scoring, shared_decoder, tree, wrapper

    logits = torch.zeros(PROMPT_COUNT * GROUP_SIZE, VOCABULARY_SIZE)
    shared_decoder.Replays = lambda device: lambda *arguments: logits
    wrapper.SharedPromptDecoder = lambda runner, *rest: shared_decoder.SharedPromptDecoder(runner, True, True, rest[-1])
    scoring.linear_log_probs = run_free_head
    tree._BLOCK_TOKENS.clear()
    return 4096


def build_policy():
    words = [f"w{index}" for index in range(VOCABULARY_SIZE)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = tiny_model(vocab_size=VOCABULARY_SIZE, max_position_embeddings=4096, eos_token_id=None, **sizes)
    policy = rlmods.TransformersWrapper(model, PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    assert policy.path == "tree"
    del model.model.layers[0]
    model.model.norm, model.model.rotary_emb.forward = torch.nn.Identity(), lambda *_, **__: None
    return policy


def build_prompt(generator: random.Random) -> str:
    length = generator.randint(PROMPT_TOKENS * 3 // 4, PROMPT_TOKENS * 5 // 4)
    return " ".join(f"w{generator.randrange(VOCABULARY_SIZE)}" for _ in range(length))


def main() -> None:
    torch.set_num_threads(1)
    is_current = Path(rlmods.__file__).with_name("inference").is_dir()
    micro_batch_tokens = emulate_gpu_host() if is_current else emulate_baseline_gpu_host()
    cost_function_name = "estimate_pass_cost" if is_current else "pass_cost"
    estimate_cost = getattr(micro_batches, cost_function_name)
    setattr(micro_batches, cost_function_name, lambda tokens, device: estimate_cost(tokens, torch.device("cuda")))
    generator, step_ends = random.Random(0), []
    with tempfile.TemporaryDirectory() as directory:
        trainer = rlmods.train(
            build_policy(),
            [build_prompt(generator) for _ in range(PROMPT_COUNT * STEP_COUNT)],
            reward_fn=lambda completions: [zlib.crc32(text.encode()) / 2**32 for text in completions],
            prompts_per_step=PROMPT_COUNT,
            group_size=GROUP_SIZE,
            max_new_tokens=NEW_TOKENS,
            micro_batch_tokens=micro_batch_tokens,
            steps=STEP_COUNT,
            callbacks=[lambda *_: step_ends.append(time.perf_counter())],
            progress=False,
            output_dir=directory,
        )
    metrics = trainer.metrics[1:]
    assert all(record["tokens_sampled"] == PROMPT_COUNT * GROUP_SIZE * NEW_TOKENS for record in metrics)
    seconds = {name: [record[f"time/{name}"] for record in metrics] for name in ("sample", "update", "step")}
    print(json.dumps(seconds | {"wall": [end - start for start, end in pairwise(step_ends)]}))


if __name__ == "__main__":
    main()
