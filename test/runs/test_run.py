import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from rlmods import InputError, Run
from rlmods.runs.run_directory import MetricsReader, read_metrics
from rlmods.testing import random_batch


class StatefulValue:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        if isinstance(self.value, Exception):
            raise self.value
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def read_logged_steps():
    return [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_resume_discards_the_steps_after_the_checkpoint():
    with Run("run") as run:
        assert run.resume(component=StatefulValue()) == 0
        run.log({"loss": torch.tensor(0.5), "norm": torch.inf}, random_batch())
        run.save(component=StatefulValue(Counter(a=1)))
        expected = random.random(), torch.rand(1)
        run.log({"loss": 1}, random_batch())
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    with Run("run") as run:
        component = StatefulValue()
        assert run.resume(component=component) == 1 and component.value == {"a": 1}
        assert (random.random(), torch.rand(1)) == expected
        assert run.metrics == [{"step": 1, "loss": 0.5, "norm": None}]
        assert [path.name for path in Path("run/rollouts").iterdir()] == ["step-000001.jsonl"]
        run.log({})
    assert read_logged_steps() == [1, 2]


@pytest.mark.parametrize(("value", "error"), [(OSError("disk full"), OSError), (random.Random(), InputError)])
def test_a_failed_save_keeps_the_only_checkpoint(value, error):
    with Run("run", keep_checkpoints=1) as run:
        run.log({})
        run.save(first=StatefulValue(1), second=StatefulValue(1))
        run.log({})
        with pytest.raises(error):
            run.save(first=StatefulValue(2), second=StatefulValue(value))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    component = StatefulValue()
    assert Run("run").resume(first=component) == 1 and component.value == 1


def test_only_the_latest_checkpoints_are_kept():
    with Run("run") as run:
        for _ in range(4):
            run.log({})
            run.save(component=StatefulValue())
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000003", "step-000004"]


def test_a_run_never_overwrites_another():
    with Run("run") as first:
        first.log({})
        with pytest.raises(InputError, match="Another run"):
            Run("run").resume()
    with pytest.raises(InputError, match=r"already holds metrics\.jsonl"):
        Run("run").log({})
    assert read_logged_steps() == [1]
    with Run("run") as run:
        assert run.resume() == 0
    assert Path("run/unsaved-1/metrics.jsonl").exists()


def test_loading_a_checkpoint_executes_no_code_and_checks_the_format_version():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    with Run("run") as run:
        run.log({})
        checkpoint_dir = run.save(component=StatefulValue())
    torch.save({"value": Payload()}, checkpoint_dir / "component.pt")
    with pytest.raises(InputError, match="only tensors"), Run("run") as run:
        run.resume(component=StatefulValue())
    assert not Path("ran").exists()
    (checkpoint_dir / "checkpoint.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        Run("run").resume(component=StatefulValue())


@pytest.mark.parametrize("saves_checkpoints", [False, True])
def test_a_reader_sees_appended_and_updated_records(saves_checkpoints):
    with Run("run") as run:
        reader = MetricsReader(run.folder)
        assert reader.read() == []
        for step in range(3):
            run.log({"é": 0.123456789})
            assert reader.read() == run.metrics
            if saves_checkpoints:
                run.save()
            for update in ({"eval/loss": step}, {"é": 1}):
                run.metrics[-1][f"from a callback, {len(run.metrics[-1])}"] = 1
                run.update_last_record(update)
                assert reader.read() == read_metrics(run.folder) == run.metrics
        run.log({})
        assert len(reader.read()) == 4
        run.resume()
        run.log({"a longer name than before": 0})
        assert reader.read() == run.metrics
