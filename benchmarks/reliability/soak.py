"""A long asynchronous run of a tiny model, with tools and a flaky reward server. Fails on a leak. Linux only."""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import rlmods
from rlmods.testing import tiny_model, tiny_tokenizer


class FlakyRewardHandler(BaseHTTPRequestHandler):
    """Answers 10% of the requests with status 503, and closes the connection on another 5%."""

    def do_POST(self):
        texts, uniform_sample = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"],
            random.random(),
        )
        if uniform_sample > 0.05:
            self.send_response(503 if uniform_sample < 0.15 else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"rewards": [random.random() for _ in texts]}).encode())

    def log_message(self, *_):
        pass


def invert(number: int) -> float:
    """Inverts."""
    return 1 / number


def measure_resource_usage() -> tuple[float, int, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, handles = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, threads, handles


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    server = ThreadingHTTPServer(("127.0.0.1", 0), FlakyRewardHandler)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    # A tenth of the vocabulary is complete tool calls, of which some raise, and a third of it ends a completion.
    tokenizer = tiny_tokenizer()
    measurements = []
    tokenizer.add_tokens(
        [f'<tool_call>{{"name": "invert", "arguments": {{"number": {n}}}}}</tool_call>{n * " "}' for n in range(30)]
    )
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048, num_hidden_layers=1)
    model.generation_config.eos_token_id = [2, *range(160, 259)]
    with tempfile.TemporaryDirectory() as directory:
        trainer = rlmods.train(
            model,
            [f"Invert {number}." for number in range(100)],
            tokenizer=tokenizer,
            tools=[invert],
            reward_fn=f"http://127.0.0.1:{server.server_port}",
            reward_options={"backoff": 0.005, "retries": 6},
            callbacks=[lambda *_: measurements.append((time.perf_counter(), *measure_resource_usage()))],
            **{"steps": steps, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 6, "max_turns": 3},
            max_staleness=2,
            output_dir=directory,
            progress=False,
        )
    print("| Steps | Seconds per step | Peak memory, MB | Peak threads | Peak file handles |\n" + "|---" * 5 + "|")
    peaks, size = [], steps // 5
    for start in range(0, 5 * size, size):
        times, *columns = zip(*measurements[start : start + size], strict=True)
        peaks.append([max(column) for column in columns])
        cells = f"{start + 1} to {start + size}", f"{(times[-1] - times[0]) / size:.3f}", *map(round, peaks[-1])
        print("|", " | ".join(map(str, cells)), "|")
    calls = 4 * sum(record.get("tool_calls", 0) for record in trainer.metrics)
    print(f"{calls:.0f} tool calls.")
    assert calls and all(
        last - early <= tolerance for early, last, tolerance in zip(peaks[1], peaks[-1], (30, 4, 8), strict=True)
    )
