"""The trainer of a language model, which adds text generation and recovery from failed learner workers."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

import rlmods
from rlmods.chat.history import History
from rlmods.chat.images import get_image_tokenizer
from rlmods.collectors import Collector, DatasetCollector
from rlmods.config.schema import Config
from rlmods.core.protocols import LanguagePolicy
from rlmods.core.sampler import Sampler, Sampling, is_single_prompt, to_histories
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.learners.usage import pop_device_usage
from rlmods.models.classifier import ClassifierWrapper
from rlmods.runs.console import RunConsole
from rlmods.runs.hub import prepare_repository, upload_model
from rlmods.runs.recovery import PartialStep
from rlmods.training.evaluators import get_sampling_options
from rlmods.training.generation import generate_with_transformers
from rlmods.training.initial_models import InitialOptimizerState
from rlmods.training.model_card import build_model_card
from rlmods.training.trainer import Trainer
from rlmods.training.truncation import TruncationMonitor
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError, LearnerLost
from rlmods.weight_sync.colocation import Colocation

_MAX_RESTARTS_PER_CHECKPOINT = 3


@dataclass(kw_only=True)
class LanguageTrainer(Trainer[Config]):
    """The components and the loop of a language model run."""

    collector: Collector | DatasetCollector
    sampler: Sampler | LanguagePolicy | None
    """The separate sampler, or else the policy. None after the run, when all workers have exited."""
    initial_optimizer_state: InitialOptimizerState | None = None
    """Set if the run starts from the checkpoint of another run."""
    _recorded_kernels: dict[str, str] | None = None

    def __post_init__(self) -> None:
        self.run.log_samples_every = self.config.log_samples_every
        self._truncation_monitor = TruncationMonitor(self.config)

    @property
    def policy(self) -> LanguagePolicy:
        """The policy. With workers, it is their metadata during the run, and afterwards the saved model."""
        return self._saved_policy if self.config.workers and self.sampler is None else self._learner_policy

    def fit(self) -> None:
        """Train. If a learner worker fails, restart the workers and resume from the last checkpoint."""
        with self._advise_resume_on_error():
            self._fit_with_restarts()

    def _fit_with_restarts(self) -> None:
        components = self._get_stateful_components()
        del components["learner"]
        initial_states = {}
        if self.config.workers:
            initial_states = deepcopy({name: component.state_dict() for name, component in components.items()})
        failure_counts = Counter[int]()
        while True:
            try:
                if failure_counts:
                    assert isinstance(self.learner, rlmods.RayLearner)
                    self.learner.recover()
                return self._fit(resume=self.config.resume or bool(failure_counts))
            except LearnerLost as error:
                failure_counts[self._checkpoint_step] += 1
                if failure_counts[self._checkpoint_step] > _MAX_RESTARTS_PER_CHECKPOINT:
                    raise
                warnings.warn(f"{error}\nThe run goes back to step {self._checkpoint_step}.", stacklevel=1)
            for name, state in initial_states.items():  # The run may have no checkpoint yet.
                components[name].load_state_dict(deepcopy(state))

    def generate(self, prompts: Any = None, **options: Any) -> str | list[str] | torch.Tensor:
        """Generate completions, by default with the sampling options of training.

        Args:
            prompts: A text or a chat, or a list of them, or a tensor of token ids.
            options: The fields of `Sampling`, `chat_template_kwargs`, or arguments of transformers' `generate`.

        Returns:
            One completion for one prompt, and a list for a list. For token ids, what transformers' `generate` returns.
        """
        if self.recipe.reads_key("scores"):
            raise InputError("A reward model generates no text. To score texts, use ModelReward(trainer.policy).score.")
        template_kwargs = options.pop("chat_template_kwargs", None) or {}
        if prompts is None or isinstance(prompts, torch.Tensor):
            inputs = {} if prompts is None else {"input_ids": prompts}
            return self._get_local_policy().transformers_generate(**inputs, **options)
        histories = [self._apply_chat_defaults(history, template_kwargs) for history in to_histories(prompts)]
        completions = self._generate_completions(histories, options)
        return completions[0] if is_single_prompt(prompts) and len(completions) == 1 else completions

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None:
        """Save the policy in the directory `folder`. With `merge=False`, a LoRA policy is saved as its adapter."""
        self.policy.save_pretrained(folder, merge, save_dtype or self.config.save_dtype)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        merge: bool = True,
        best: bool = False,
        token: str | None = None,
    ) -> str:
        """Upload the model and a model card to the Hugging Face Hub, and return the repository's URL.

        Args:
            repo_id: The repository, as "namespace/name" or "name". It is created if it does not exist.
            private: If true, a new repository is private, and an existing public one raises `InputError`.
            merge: Merge a LoRA adapter into its base model. False uploads only the adapter.
            best: Upload the model that `keep_best` selected, instead of the latest.
            token: A Hub token with write access. Defaults to `HF_TOKEN`, or to that of `hf auth login`.
        """
        if best and not (self._best_model and self._best_model.result):
            raise InputError("best=True needs a run with keep_best that has kept a model.")
        is_adapter = self._learner_policy.has_adapter and not merge
        repo_id = prepare_repository(repo_id, private, token)
        records = self.metrics
        with TemporaryDirectory(prefix=".upload-", dir=self.run.folder) as staging_dir:
            model_dir = Path(staging_dir)
            if best and self._best_model and self._best_model.result:
                records = [record for record in records if record["step"] <= self._best_model.result.step]
                model_dir = self._best_model.best_dir / ("adapter" if is_adapter else "")
            elif self.sampler is None:  # The run has ended, and has saved its model.
                model_dir = self.run.folder / ("adapter" if is_adapter else "model")
            else:
                with self._activate_learner():
                    self.save_pretrained(model_dir, merge)
            policy = self._learner_policy
            model_type = "image_text" if get_image_tokenizer(policy.tokenizer) else policy.model_type
            model_card = build_model_card(repo_id, self.config, records, model_type, is_adapter)
            url = upload_model(model_dir, repo_id, model_card, token)
        self._print_status(f"The model was uploaded to {url}")
        return url

    @property
    def _learner_policy(self) -> LanguagePolicy:
        assert isinstance(self.learner.policy, LanguagePolicy)
        return self.learner.policy

    @cached_property
    def _saved_policy(self) -> LanguagePolicy:
        wrapper_class = ClassifierWrapper if self.recipe.reads_key("scores") else TransformersWrapper
        return wrapper_class.from_pretrained(
            self.run.folder / ("adapter" if self._learner_policy.has_adapter else "model")
        )

    def _get_local_policy(self) -> TransformersWrapper:
        if not isinstance(self.policy, TransformersWrapper):
            raise InputError(
                "While the model is on workers, generate() needs an online recipe, text prompts, "
                "and only the options of Sampling."
            )
        return self.policy

    def _apply_chat_defaults(self, history: History, template_kwargs: Mapping[str, object]) -> History:
        """Apply the system prompt and the template variables of the training data."""
        source = self.collector.env if isinstance(self.collector, Collector) else self.collector.examples
        history = history.with_default_template_kwargs({**(source.chat_template_kwargs or {}), **template_kwargs})
        return history.with_system_prompt(source.system_prompt)

    def _generate_completions(self, histories: list[History], options: Mapping[str, Any]) -> list[str]:
        if not options.keys() <= {field.name for field in fields(Sampling)}:
            policy = self._get_local_policy()
            return [
                completion
                for history in histories
                for completion in generate_with_transformers(policy, history, self.config, options)
            ]
        is_remote = not isinstance(self.policy, TransformersWrapper) and isinstance(self.collector, Collector)
        sampler = self.sampler if is_remote else self._get_local_policy()
        assert isinstance(sampler, Sampler)
        batch = sampler.generate(histories, **get_sampling_options(self.config) | dict(options))
        return [history.completion for history in batch["history"]]

    def _log_step(self, step: PartialStep) -> None:
        super()._log_step(step)
        if self._rollouts is not None and not (self.saves_rollouts or self.recipe.form):
            self.run.log_samples(self._rollouts, self.run.step)

    def _show_progress(self, console: RunConsole) -> None:
        if not self.config.progress:
            return
        console.show_record(self.metrics[-1], self._estimate_total_steps())
        console.show_sample(self.run.pop_samples("eval" if self.recipe.form else "train"))
        if self._rollouts is not None:
            for note in self._truncation_monitor.check_step(self.metrics[-1], self._rollouts):
                console.show_note(note)

    def _estimate_total_steps(self) -> int | None:
        """Dynamic sampling draws more than `prompts_per_step` prompts a step, so `epochs` ends the run earlier."""
        total_steps = self.collector.total_steps
        if not (total_steps and self.config.epochs and isinstance(self.collector, Collector) and self.recipe.keep):
            return total_steps
        prompt_count = sum(
            record.get("groups/sampled", 0) + record.get("prompts/overlong", 0) for record in self.metrics
        )
        if not prompt_count:
            return total_steps
        estimate = math.ceil(self.config.epochs * len(self.collector.env) * self.run.step / prompt_count)
        return max(self.run.step, min(total_steps, estimate))

    def _measure_performance(self, metrics: Mapping[str, float]) -> dict[str, float]:
        usages = self.learner.run_on_workers(pop_device_usage)
        if usages[0].kernels != self._recorded_kernels:
            self._recorded_kernels = usages[0].kernels
            self.run.save_kernels(usages[0].kernels)
        # With tensor parallelism, each rank counts all operations of a token but executes only its partition.
        busy_seconds = fmean(usage.training_flops / usage.peak_flops for usage in usages) / self.config.parallel.tensor
        performance = {
            "perf/mfu": busy_seconds / metrics["time/update"],
            "perf/peak_memory_gb": max(usage.peak_bytes for usage in usages) / 1e9,
        }
        if "tokens_sampled" in metrics:  # An asynchronous collector samples throughout the step.
            seconds = metrics["time/step" if self.config.max_staleness else "time/sample"]
            performance["perf/sampled_tokens_per_second"] = metrics["tokens_sampled"] / seconds
        return performance

    def _restore_state(self, resume: bool) -> PartialStep | None:
        partial_step = super()._restore_state(resume)
        if self.initial_optimizer_state and not (self._checkpoint_step or partial_step):
            self._print_status(self.initial_optimizer_state.restore(self.learner))
        return partial_step

    def _activate_learner(self) -> AbstractContextManager[None]:
        if not isinstance(self.sampler, Sampler):
            return nullcontext()
        return Colocation(self.sampler, self.config.share_devices).activate_learner(self.learner)

    def _export_policy(self, directory: Path) -> None:
        with self._activate_learner():
            self.save_pretrained(directory)
            if self.policy.has_adapter:
                self.save_pretrained(directory / "adapter", merge=False)

    def _save_model(self) -> None:
        with self._activate_learner():
            for name in ["adapter", "model"] if self.policy.has_adapter else ["model"]:
                with atomic_directory(self.run.folder / name) as directory:
                    self.save_pretrained(directory, merge=name == "model")
