"""Every loss and advantage against a naive loop."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
from rlhf_api.training import Guards, Kl, Score
from rlhf_trainer import advantages, losses
from rlhf_trainer.checkpoints.state import TensorShard
from rlhf_trainer.models import heads
from rlhf_trainer.ppo.controls import KlController, MovingAverage, RunningMoments, find_breach

numbers = st.floats(-4, 4, allow_subnormal=False)
unit = st.floats(0, 1)
epsilons = st.floats(0.01, 0.9)
rows = st.lists(numbers, min_size=1, max_size=7)
triples = st.lists(st.tuples(numbers, numbers, numbers), min_size=1, max_size=12)
ragged_pairs = st.lists(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=7), min_size=1, max_size=5)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def flat(ragged):
    return [item for row in ragged for item in row]


def close(expected):
    return pytest.approx(expected, abs=1e-8)


@given(ragged_pairs, unit, unit)
def test_advantages_and_returns(responses, gamma, lambda_):
    rewards, values = tensor(flat(responses)).T
    found, returns = advantages.generalized_advantages(rewards, values, list(map(len, responses)), gamma, lambda_)
    expected = flat(naive.advantages(*zip(*response, strict=True), gamma, lambda_) for response in responses)
    assert found.tolist() == close(expected)
    assert returns.tolist() == close([a + value for a, (_, value) in zip(expected, flat(responses), strict=True)])


def test_undiscounted_returns_are_the_rewards_to_come_with_the_score():
    _, returns = advantages.generalized_advantages(tensor([1, 2, 10, 5]), tensor([3, -1, 7, 2]), [3, 1], 1.0, 1.0)
    assert returns.tolist() == [13, 12, 10, 5]


@given(st.lists(st.tuples(numbers, rows), min_size=1, max_size=5), unit)
def test_token_rewards(responses, beta):
    scores, ratios = zip(*responses, strict=True)
    expected = flat([*(-beta * r for r in row[:-1]), score - beta * row[-1]] for score, row in responses)
    found = advantages.token_rewards(tensor(scores), tensor(flat(ratios)), list(map(len, ratios)), beta)
    assert found.tolist() == close(expected)


@given(rows)
def test_whitening(values):
    assert advantages.whiten(tensor(values)).tolist() == close(naive.whitened(values))


@pytest.mark.parametrize("value", [0.0, 0.1, 3.7, -1234.567])
@pytest.mark.parametrize("count", [1, 7, 1000])
def test_equal_advantages_whiten_to_zero(value, count):
    assert advantages.whiten(torch.full((count,), value)).abs().max() < 1e-6


@given(st.lists(rows, min_size=1, max_size=4), st.none() | epsilons, st.none() | epsilons, st.booleans(), unit)
def test_score_shaping_with_running_moments(batches, clip_at, sigmas, normalize, penalty):
    settings = Score(clip=clip_at, clipSigma=sigmas, normalize=normalize, missingEosPenalty=penalty)
    moments, history = RunningMoments(), []
    for batch in batches:
        history += batch
        moments.update(tensor(batch))
        ended = [index % 2 == 0 for index in range(len(batch))]
        found = advantages.shape_scores(tensor(batch), torch.tensor(ended), moments.mean, moments.deviation, settings)
        pairs = zip(batch, ended, strict=True)
        expected = [naive.shaped_score(*pair, history, clip_at, sigmas, normalize, penalty) for pair in pairs]
        assert found.tolist() == pytest.approx(expected, abs=1e-6)


@given(triples, epsilons)
def test_policy_loss_and_its_diagnostics(tokens, epsilon):
    new, old, advantage = tensor(tokens).T
    ratios = [math.exp(n) / math.exp(o) for n, o, _ in tokens]
    expected = [naive.surrogate_loss(ratio, a, epsilon) for ratio, a in zip(ratios, advantage.tolist(), strict=True)]
    assert losses.policy_loss(new, old, advantage, epsilon).tolist() == close(expected)
    assert losses.outside_clip_range(new, old, epsilon).tolist() == [abs(ratio - 1) > epsilon for ratio in ratios]
    assert losses.approximate_kl(new, old).tolist() == close([ratio - 1 - math.log(ratio) for ratio in ratios])


@given(triples, epsilons)
def test_value_loss(tokens, epsilon):
    expected = [naive.clipped_value_loss(*token, epsilon) for token in tokens]
    assert losses.value_loss(*tensor(tokens).T, epsilon).tolist() == close(expected)


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=9))
def test_pairwise_loss(pairs):
    assert losses.pairwise_loss(*tensor(pairs).T).tolist() == close([naive.preference_loss(*pair) for pair in pairs])


@given(rows, rows, st.data())
def test_span_loss(chosen, rejected, data):
    longest = max(len(chosen), len(rejected))
    shared = data.draw(st.integers(0, min(len(chosen), len(rejected), longest - 1)))
    held = [side + side[-1:] * (longest - len(side)) for side in (chosen, rejected)]
    expected = statistics.fmean(naive.preference_loss(held[0][t], held[1][t]) for t in range(shared, longest))
    assert float(losses.span_loss(tensor(chosen), tensor(rejected), shared)) == close(expected)


@pytest.mark.parametrize(("pooling", "pool"), [("last", lambda r: r[-1]), ("mean", statistics.fmean), ("max", max)])
@given(responses=st.lists(rows, min_size=1, max_size=4))
def test_pooling(pooling, pool, responses):
    found = losses.pool_scores(tensor(flat(responses)), list(map(len, responses)), pooling)
    assert found.tolist() == close([pool(response) for response in responses])


@pytest.mark.parametrize(
    ("values", "returns", "expected"),
    [([1, 2, 3], [1, 2, 3], 1), ([0, 0, 0], [1, 2, 3], 0), ([3, 2, 1], [1, 2, 3], -3), ([1, 2, 3], [5, 5, 5], 0)],
)
def test_explained_variance(values, returns, expected):
    assert advantages.explained_variance(tensor(values), tensor(returns)) == close(expected)


@pytest.mark.parametrize(
    ("target", "kl", "factor"),
    [(None, 50, 1), (6, 6, 1), (6, 6.6, 1.01), (6, 5.4, 0.99), (6, 60, 1.02), (6, 0, 0.98)],
)
def test_adaptive_kl(target, kl, factor):
    controller = KlController(Kl(coefficient=0.2, target=target, horizon=640))
    controller.update(kl, responses=64)
    assert controller.coefficient == close(0.2 * factor)


def test_moving_average_keeps_changes_that_bf16_would_lose():
    average = MovingAverage([TensorShard("w", 0, torch.ones(1, dtype=torch.bfloat16))], decay=0.999)
    for _ in range(100):
        average.update([torch.full((1,), 1.5, dtype=torch.bfloat16)])
    assert float(average.weights[0]) == pytest.approx(1.5 - 0.5 * 0.999**100, abs=1e-5)


@pytest.mark.parametrize(
    ("kl", "entropy", "named"),
    [
        (5, 1, None),
        (5.01, 1, "maxKl"),
        (5, 0.99, "minEntropy"),
        (math.nan, 2, "not finite"),
        (1, math.inf, "not finite"),
    ],
)
def test_guards(kl, entropy, named):
    breach = find_breach(Guards(maxKl=5, minEntropy=1), kl, entropy)
    assert named in breach if named else breach is None


@given(st.integers(0, 999), st.floats(0.3, 2), st.sampled_from([None, 1.5]), st.booleans(), st.booleans())
def test_chunked_head_matches_autograd(seed, temperature, softcap, has_bias, with_entropy):
    torch.manual_seed(seed)
    linear, hidden = torch.nn.Linear(6, 11, bias=has_bias), torch.randn(10, 6, requires_grad=True)
    targets, weights = torch.randint(11, (10,)), torch.randn(2, 10)
    logits = linear(hidden) if softcap is None else softcap * torch.tanh(linear(hidden) / softcap)
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy() * with_entropy])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(heads.CHUNK_ELEMENTS, "cpu", 33)
        found = torch.stack(heads.TokenHead(linear, softcap)(hidden, targets, temperature, with_entropy))
        gradients = [
            torch.autograd.grad((out * weights).sum(), [hidden, *linear.parameters()]) for out in (found, expected)
        ]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_impossible_words_leave_the_head_finite(monkeypatch):
    monkeypatch.setitem(heads.CHUNK_ELEMENTS, "cpu", 2)
    linear = torch.nn.Linear(3, 5).requires_grad_(False)
    linear.weight.zero_()
    linear.bias.copy_(torch.tensor([-torch.inf, -torch.inf, 0, -torch.inf, 0]))
    found = heads.TokenHead(linear, None)(torch.ones(1, 3), torch.tensor([2]), 0.5, True)
    assert torch.cat(found).tolist() == pytest.approx([-0.693147, 0.693147])
