"""TRL with vLLM in its process. It runs in `.venv-vllm-gpu` on a GPU, and otherwise in `.venv-vllm`."""

import runpy
from functools import partial
from pathlib import Path

from job import Job, configure_in_process_vllm

if __name__ == "__main__":
    configure_in_process_vllm()
    import torch
    from trl.generation import vllm_generation

    # TRL has no option for the engine's precision.
    options = {"dtype": Job.from_command_line().dtype, "enforce_eager": not torch.cuda.is_available()}
    vllm_generation.LLM = partial(vllm_generation.LLM, **options)
    runpy.run_path(str(Path(__file__).with_name("run_trl.py")))
