"""Sampling alone, with the wrapper's `generate`."""

from itertools import batched

from job import Job

from rlmods import TransformersWrapper

job = Job.from_command_line()
sampler = TransformersWrapper.from_pretrained(job.model, precision=job.precision)
job.start()
for rows in batched(job.rows, job.rows_per_step, strict=True):
    batch = sampler.generate([row["prompt"] for row in rows], samples=job.group_size, max_new_tokens=job.max_new_tokens)
    job.end_step(int(batch["action_mask"].sum()))
job.write_result()
