"""A learner for small networks, whose steps would otherwise be dominated by Python overhead."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

# Experimental API. It can go when `torch.compile` traces `torch.autograd.grad` and TensorDict modules in one graph.
from torch.fx.experimental.proxy_tensor import make_fx

from rlmods.learners.kl_metrics import KLMetrics
from rlmods.learners.learner import Learner
from rlmods.learners.optimizer_step import compute_clip_scale
from rlmods.learners.optimizers import OptimizerSource
from rlmods.objectives import Loss

logger = logging.getLogger(__name__)


class CompiledLearner(Learner):
    """Traces its first step, from the policy's forward pass to the clipped gradient, and compiles that graph.

    Each row of a batch must be one action. The policy and the loss must not branch on tensor values, and must ignore
    the zero rows that pad a batch. If compilation fails, as without a C++ compiler, steps run eagerly.

    Args:
        rows: The fixed batch size. Smaller batches are padded to it. The other arguments are those of `Learner`.
    """

    def __init__(self, policy: nn.Module, loss: Loss, optimizer: OptimizerSource, *, rows: int, **options: Any) -> None:
        super().__init__(policy, loss, optimizer, **options)
        self._row_count = rows
        self._can_compile = True
        self._compiled_graph: Callable[..., list[Tensor]] | None = None
        self._metric_names: list[str] = []
        self._totals_by_row_count: dict[int, dict[str, Tensor]] = {}

    def step(self, batch: TensorDict) -> dict[str, float]:
        if self._can_compile:
            try:
                return self._run_compiled_step(batch)
            # Private API. It can go when `torch.compiler` exports the base class of its errors.
            except torch._dynamo.exc.TorchDynamoException:
                logger.info("The step could not be compiled, and runs eagerly.", exc_info=True)
                self._can_compile = False
        return super().step(batch)

    def _run_compiled_step(self, batch: TensorDict) -> dict[str, float]:
        if len(batch) not in self._totals_by_row_count:
            self._totals_by_row_count[len(batch)] = dict(self.loss.counts(batch).items())
        totals = self._totals_by_row_count[len(batch)]
        columns = dict(batch.items())
        if padding_count := self._row_count - len(batch):
            columns = {
                key: torch.cat([column, column.new_zeros(padding_count, *column.shape[1:])])
                for key, column in columns.items()
            }
        self._compiled_graph = self._compiled_graph or self._compile_graph(columns, totals)
        with torch.no_grad():
            scalars, *gradients = self._compiled_graph(*columns.values(), *totals.values())
        for weight, gradient in zip(self._weights.values(), gradients, strict=True):
            weight.grad = gradient
        norm, *metric_values = scalars.tolist()
        return dict(zip(self._metric_names, metric_values, strict=True)) | self._apply_gradients(norm)

    def _compile_graph(self, columns: dict[str, Tensor], totals: dict[str, Tensor]) -> Callable[..., list[Tensor]]:
        """Return `_compute_gradients` compiled, as a function of the values of `columns` and then of `totals`."""

        def compute_from_flat_inputs(*tensors: Tensor) -> list[Tensor]:
            batch = TensorDict(dict(zip(columns, tensors[: len(columns)], strict=True)), [self._row_count])
            return self._compute_gradients(batch, TensorDict(dict(zip(totals, tensors[len(columns) :], strict=True))))

        with torch.enable_grad():
            graph = make_fx(compute_from_flat_inputs)(*columns.values(), *totals.values())
        return torch.compile(graph.forward, fullgraph=True, dynamic=False)

    def _compute_gradients(self, batch: TensorDict, totals: TensorDict) -> list[Tensor]:
        """Return a vector of the gradient norm and the metrics, followed by each weight's clipped gradient."""
        batch = self.policy(batch)
        metrics = dict(self.loss(batch, totals).items())
        gradients = torch.autograd.grad(metrics["loss"], list(self._weights.values()), materialize_grads=True)
        kl_metrics = KLMetrics(self.loss, self.version)
        kl_metrics.add_batch(batch)
        metrics |= {name: total / kl_metrics.counts[name] for name, total in kl_metrics.sums.items()}
        self._metric_names = list(metrics)
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        scale = compute_clip_scale(norm, self.max_grad_norm)
        return [torch.stack([norm, *metrics.values()]), *(gradient.contiguous() * scale for gradient in gradients)]
