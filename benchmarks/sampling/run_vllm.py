"""Sampling alone, with vLLM's own `LLM` in this process. It runs in the environment of `make test-vllm`."""

from itertools import batched

from job import Job, configure_in_process_vllm

if __name__ == "__main__":
    configure_in_process_vllm()
    from vllm import LLM, SamplingParams

    job = Job.from_command_line()
    engine = LLM(job.model, dtype=job.dtype, enforce_eager=True, max_model_len=1024, generation_config="vllm")
    sampling = SamplingParams(n=job.group_size, max_tokens=job.max_new_tokens, logprobs=0)
    job.start()
    for rows in batched(job.rows, job.rows_per_step, strict=True):
        requests = engine.chat([row["prompt"] for row in rows], sampling, use_tqdm=False)
        job.end_step(sum(len(completion.token_ids) for request in requests for completion in request.outputs))
    job.write_result()
