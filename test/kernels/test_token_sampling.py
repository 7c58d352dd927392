import pytest
import torch

from rlmods.kernels.token_sampling import SamplingBatch, sample_tokens

LOGITS = torch.tensor([[2.0, 1.0, 0.0]])


def sample_as_lists(logits, uniform, temperature=1.0, top_k=0, top_p=1.0):
    columns = [torch.as_tensor(column).float().expand(len(logits)) for column in (uniform, temperature, top_k, top_p)]
    return [result.tolist() for result in sample_tokens(logits, SamplingBatch(*columns))]


def test_temperature_and_top_k_in_the_reported_log_probs():
    assert sample_as_lists(LOGITS, 0, temperature=0.5) == [[0], [pytest.approx(-0.1429, abs=1e-4)]]
    assert sample_as_lists(LOGITS, 0, top_k=2) == [[0], [pytest.approx(-0.4076, abs=1e-4)]]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, 0, 1, [0.665, 0.245, 0.090]),
        (0.5, 0, 1, [0.867, 0.117, 0.016]),
        (1, 1, 1, [1, 0, 0]),
        (1, 2, 1, [0.731, 0.269, 0]),
        (1, 0, 0.7, [0.731, 0.269, 0]),
        (1, 0, 0.6, [1, 0, 0]),
        (1, 2, 0.7, [1, 0, 0]),
    ],
)
def test_the_sampled_distribution(temperature, top_k, top_p, expected):
    columns = torch.tensor([[temperature, top_k, top_p], [1, 3, 1]] * 1000).T  # Every other row has other settings.
    tokens, _ = sample_as_lists(LOGITS.flip(1).expand(2000, 3), (torch.arange(2000) + 0.5) / 2000, *columns)
    frequencies = torch.tensor(tokens[::2]).bincount(minlength=3).flip(0) / 1000
    assert frequencies.tolist() == pytest.approx(expected, abs=0.003)


def test_a_wide_nucleus_and_extreme_uniform_samples():
    assert len(set(sample_as_lists(torch.zeros(500, 5000), torch.arange(500) / 500, top_p=0.5)[0])) == 500
    assert sample_as_lists(torch.tensor([[-torch.inf, 0, -torch.inf]] * 2), [0.0, 1 - 1e-12])[0] == [1, 1]
