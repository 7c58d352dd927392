"""The exact KL divergence to a teacher model, and checks that a teacher can score the student's tokens."""

from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from rlmods.core.protocols import HasTokenizer
from rlmods.core.scorer import RemoteScorer
from rlmods.models.base import ModelWrapper
from rlmods.models.heads import HeadInputs, clamp_log_probs
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from rlmods.inference.wrapper import TransformersWrapper

type TeacherModel = TransformersWrapper
"""A lazy alias, so that `inspect.signature` works although this layer cannot import the class at run time."""

PADDING_LOG_PROB = -30.0
"""The teacher's log-prob of an id outside its vocabulary. It is finite, and low enough for the student to avoid it."""


class TeacherKL:
    """A head that computes KL(student ‖ teacher) over the whole vocabulary at each action position.

    It stores the teacher's hidden states, and computes the teacher's logits one chunk of positions at a time.

    Args:
        teacher: A `TransformersWrapper` with the student's vocabulary. It receives no gradient.

    Example:
        >>> from rlmods import TeacherKL, make_batch
        >>> from rlmods.testing import tiny_policy
        >>> student = tiny_policy()
        >>> student.add_head("teacher_kl", TeacherKL(tiny_policy(seed=1)))
        >>> batch = student(make_batch([[5, 6]], [[7, 8]]), request=["teacher_kl"])
        >>> (batch["teacher_kl"] > 0).tolist()
        [[False, False, True, True]]
    """

    def __init__(self, teacher: TeacherModel) -> None:
        self.teacher = teacher
        teacher.add_head("hidden", lambda inputs: inputs.hidden)

    def attach(self, student: ModelWrapper) -> None:
        """Raise `InputError` if the vocabulary of `student` differs from the teacher's."""
        check_same_vocabulary(student, self.teacher, "teacher")

    @torch.no_grad()
    def compute_context(self, batch: TensorDict) -> Tensor:
        """Return the teacher's hidden states, [rows, tokens, hidden size]."""
        self._project = self.teacher.get_output_layer()
        batch, _ = replace_padding_ids(batch, self.teacher)
        return self.teacher.write_outputs(batch, ["hidden"])["hidden"]

    def __call__(self, inputs: HeadInputs) -> Tensor:
        with torch.no_grad():
            teacher_inputs = HeadInputs(inputs.contexts[self], inputs.tokens, inputs.temperature, self._project)
            teacher_log_probs = clamp_log_probs(teacher_inputs.log_probs)
        student_log_probs = clamp_log_probs(inputs.log_probs)
        # Models with one tokenizer may pad their output layers to different sizes. A negative width truncates.
        padding_width = student_log_probs.shape[1] - teacher_log_probs.shape[1]
        teacher_log_probs = pad(teacher_log_probs, (0, padding_width), value=PADDING_LOG_PROB)
        return (student_log_probs.exp() * (student_log_probs - teacher_log_probs)).sum(-1)


def replace_padding_ids(batch: TensorDict, scorer: object) -> tuple[TensorDict, Tensor | None]:
    """Replace token ids outside the vocabulary of `scorer` by 0.

    A model whose output layer is padded beyond the tokenizer's size can sample such ids.

    Returns:
        A shallow copy of `batch` and the mask of the replaced ids, or `batch` and None if the vocabulary is unknown.
    """
    if not isinstance(scorer, ModelWrapper | RemoteScorer) or scorer.tokenizer is None:
        return batch, None
    if isinstance(scorer, ModelWrapper):
        vocabulary_size = len(scorer.model.get_input_embeddings().weight)
    else:
        vocabulary_size = len(scorer.tokenizer)
    key = scorer.resolve_key("tokens")
    is_padding = batch[key] >= vocabulary_size
    return batch.copy().set(key, batch[key].masked_fill(is_padding, 0)), is_padding


def check_same_vocabulary(policy: HasTokenizer, scorer: HasTokenizer, role: str) -> None:
    """Raise `InputError` if both have a tokenizer and the vocabularies differ. `role` names `scorer` in the message."""
    if policy.tokenizer and scorer.tokenizer and policy.tokenizer.get_vocab() != scorer.tokenizer.get_vocab():
        raise InputError(
            f"The {role} has another vocabulary than the model ({len(scorer.tokenizer):,} and "
            f"{len(policy.tokenizer):,} tokens), so it cannot score the model's token ids. "
            f"Use a {role} with the model's tokenizer."
        )
