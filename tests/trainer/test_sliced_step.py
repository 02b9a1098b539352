"""The step of a single CPU rank in bf16, against torch's own AdamW and clipping on whole tensors."""

import math

import pytest
import torch

import harness
import tiny
from rlhf_trainer.batch import Exchange
from rlhf_trainer.context import Context
from rlhf_trainer.engine import sliced_step
from rlhf_trainer.engine.learner import Learner, accumulate_language_model
from rlhf_trainer.models.heads import ScalarHead
from rlhf_trainer.models.loading import load_policy

TEXTS = [Exchange([5, 6], [7, 8, 0]), Exchange([9, 5, 5], [6, 0])]
RATE, HEAD_RATE, DECAY = 1e-2, 3e-2, 0.5


@pytest.fixture
def make_learner(base, monkeypatch):
    monkeypatch.setattr(sliced_step, "SLICE_ELEMENTS", 101)  # it divides no weight's size

    def make(precision="bf16", **settings):
        compute = {"precision": precision, "microBatchTokens": 1}
        run = harness.prepare(base, phases=["sft"], compute=compute, sft={"weightDecay": DECAY, **settings})
        started = Context.start(run.request("sft"), "sft")
        assert started.placement.compute.stage == 0
        policy = load_policy(base / "model", started.placement.dtype)
        policy.value_head = ScalarHead(torch.nn.Parameter(torch.ones(policy.model.config.hidden_size)))
        learner = Learner(policy, started.placement, started.settings)
        learner.set_learning_rate(RATE, HEAD_RATE)
        return learner

    with harness.as_only_rank():
        yield make


def saved(learner):
    return {piece.name: piece.values.clone() for piece in learner.state.pieces() if piece.saved}


@pytest.mark.parametrize("limit", [pytest.param(0.01, id="clipped"), pytest.param(1e6, id="within the limit"), 0])
def test_it_gives_the_weights_and_moments_of_torchs_adamw(make_learner, limit):
    learner = make_learner(maxGradNorm=limit)
    weights = learner.weights.trained
    masters = {name: weight.detach().float() for name, weight in weights.items()}
    rates = {"value_head.weight": HEAD_RATE}
    groups = [
        {"params": [master], "lr": rates.get(name, RATE), "weight_decay": DECAY * (master.dim() > 1)}
        for name, master in masters.items()
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for _ in range(3):
        accumulate_language_model(learner, TEXTS)
        weights["value_head.weight"].grad.fill_(0.125)  # a language model's loss gives it none
        for name, master in masters.items():
            master.grad = weights[name].grad.float()
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), limit or math.inf)
        adam.step()
        assert learner.step()
        assert learner.grad_norm == pytest.approx(float(norm), rel=1e-5) and learner.grad_norm > 0.01
    state = saved(learner)
    for name, master in masters.items():
        torch.testing.assert_close(state[f"weight/{name}"], master.flatten(), rtol=0, atol=1e-6)
        for moment in ("exp_avg", "exp_avg_sq"):
            expected = adam.state[master][moment].flatten()
            tolerance = 1e-5 * float(expected.abs().max())
            torch.testing.assert_close(state[f"{moment}/{name}"], expected, rtol=0, atol=tolerance)
        assert torch.equal(weights[name].flatten(), state[f"weight/{name}"].bfloat16())


@pytest.mark.parametrize(("weight", "may_apply"), [(math.nan, True), (math.inf, True), (1, False)])
def test_a_skipped_step_leaves_nothing_behind(make_learner, weight, may_apply):
    disturbed, plain = make_learner(), make_learner()
    accumulate_language_model(disturbed, TEXTS, weight)
    assert not disturbed.step(lambda: may_apply)
    for learner in (disturbed, plain):
        accumulate_language_model(learner, TEXTS)
        assert learner.step()
    torch.testing.assert_close(saved(disturbed), saved(plain), rtol=0, atol=0)


def test_a_frequent_tokens_gradient_is_not_rounded_away(base, make_learner):
    tiny.write_model(base / "model", tie_word_embeddings=False)

    def gradient(precision):
        learner = make_learner(precision)
        accumulate_language_model(learner, [Exchange([5], [5] * 32)] * 32)
        return next(weight for name, weight in learner.weights.trained.items() if "embed" in name).grad[5].float()

    exact = gradient("fp32")
    assert (gradient("bf16") - exact).norm() < 0.1 * exact.norm()


def test_adams_moments_are_not_allocated_beside_the_float32_gradients_of_deepspeeds_start(make_learner, monkeypatch):
    """Together they would be the peak: 20 bytes a parameter, where the memory estimate counts 16."""
    steps = []
    monkeypatch.setattr(torch.optim.AdamW, "step", steps.append)
    make_learner()
    assert steps == []
