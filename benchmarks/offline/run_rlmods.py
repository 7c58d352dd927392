"""The offline recipes through `train`, with its default settings."""

import tempfile

from job import LEARNING_RATE, Job

import rlmods

job = Job.from_command_line()

with tempfile.TemporaryDirectory() as directory:
    rlmods.train(
        job.model,
        job.rows,
        recipe=job.recipe,
        callbacks=[job.record_step],
        batch_size=job.rows_per_step,
        optimizer={"lr": LEARNING_RATE},
        lora={"rank": job.lora_rank},
        precision=job.precision,
        steps=job.steps,
        output_dir=directory,
    )
job.write_result()
