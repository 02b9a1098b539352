"""What a PPO step must and must not do, seen through the real trainer."""

import deepspeed
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import pre_tokenizers

import harness
import naive
import recording
import tiny
from rlhf_api.outcomes import InvalidData, InvalidSpec, Outcome
from rlhf_trainer.batch import Exchange, Packed
from rlhf_trainer.context import Context
from rlhf_trainer.engine.learner import Learner
from rlhf_trainer.models.loading import load_policy
from rlhf_trainer.phases.sft import accumulate_language_model
from rlhf_trainer.ppo import models as ppo_models
from rlhf_trainer.rollout.engine import draw_tokens


def ppo_alone(base, name="job", expression="sum(ids) % 7 - 2.5", spec=None, **ppo):
    ppo = {"rewards": [recording.write_reward(base, name, expression)], **ppo}
    return harness.prepare(
        base, name, **harness.merged({"phases": ["ppo"], "data": {"evalFraction": 0}, "ppo": ppo}, spec or {})
    )


def test_tokens_are_drawn_in_proportion_to_their_tempered_probability():
    logits = torch.tensor([2.0, -torch.inf, 0.5, -3.0, 1.0])
    draws = (torch.arange(100_000, dtype=torch.float64) + 0.5) / 100_000
    tokens, _ = draw_tokens(logits.expand(len(draws), -1), draws, temperature=0.7)
    weights = np.exp(logits.numpy() / 0.7)
    assert (tokens.bincount() / len(draws)).tolist() == pytest.approx(weights / weights.sum(), abs=2e-5)


def test_the_trainer_samples_at_the_temperature_that_it_scores_with(base):
    tiny.write_rows(base / "pairs.jsonl", [{"prompt": "the film"}])
    spec = {"data": {"maxResponseTokens": 1}}
    run = ppo_alone(base, spec=spec, maxSteps=1, batchSize=1500, samplesPerPrompt=1500, temperature=0.5).train()
    prompt = run.table("ppo").segments(0)[0]
    expected = naive.distributions(naive.load_language_model(base / "model"), prompt, [0], 0.5)[0].detach()
    drawn = torch.tensor([response[0] for _, response in recording.rollouts(base, "job")[0]])
    assert float((drawn.bincount(minlength=len(expected)) / 1500 - expected.exp()).abs().sum() / 2) < 0.05
    assert run.metrics("ppo")[0]["entropy"] == pytest.approx(float(-(expected.exp() * expected).sum()), abs=1e-5)
    assert run.metrics("ppo")[0]["distinct_fraction"] == len(drawn.unique()) / 1500


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_the_first_ratio_is_1_despite_dropout_and_temperature(base, precision, lora):
    tiny.write_model(base / "model", "opt", dropout=0.1, attention_dropout=0.1, layerdrop=0.1)
    compute = {"precision": precision, "gradientCheckpointing": True, "microBatchTokens": 40}
    steps = ppo_alone(base, spec={"compute": compute}, temperature=0.7, lora=lora).train().metrics("ppo")
    assert [(step["approx_kl"], step["clip_fraction"]) for step in steps] == [(0, 0)] * 3
    assert steps[0]["kl"] == 0
    assert steps[2]["kl"] != 0


def test_responses_of_1_and_200_tokens_give_one_gradient_at_any_micro_batch_size(base):
    exchanges = [Exchange([5, 6], [0]), Exchange([7], [4 + t % 19 for t in range(200)])] * 2
    plain = naive.load_language_model(base / "model")
    loss = -torch.cat([naive.logprobs(plain, item.prompt, item.response) for item in exchanges]).mean()
    expected = torch.autograd.grad(loss, list(plain.parameters()))
    for budget in (256, 8192):
        run = harness.prepare(base, phases=["sft"], compute={"microBatchTokens": budget, "zeroStage": 0})
        with harness.as_only_rank():
            context, policy = Context.start(run.request("sft"), "sft"), load_policy(base / "model", torch.float32)
            accumulate_language_model(Learner(policy, context.placement, context.settings), exchanges)
        torch.testing.assert_close(
            [p.grad.cpu() for p in policy.model.parameters()], list(expected), atol=1e-6, rtol=1e-4
        )


def test_compute_settings_reach_deepspeed(base, monkeypatch):
    engines, initialize = [], deepspeed.initialize

    def spy(**arguments):
        engines.append((result := initialize(**arguments))[0])
        return result

    monkeypatch.setattr(deepspeed, "initialize", spy)
    compute = {"offload": ["optimizer", "parameters"], "deepspeed": {"zero_optimization": {"reduce_bucket_size": 5000}}}
    ppo_alone(base, spec={"compute": compute}, maxSteps=1).train()
    found = [
        (
            e.zero_optimization_stage(),
            e.zero_reduce_bucket_size(),
            bool(e.zero_offload_optimizer()),
            bool(e.zero_offload_param()),
        )
        for e in engines
    ]
    assert found == [(3, 5000, True, True), (3, 5000, True, True), (3, 5000, False, False)]  # actor, critic, reference


def test_gradient_checkpointing_keeps_fewer_activations(base):
    def kept_elements(policy):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            policy(Packed.of([Exchange([5] * 50, [6] * 50)], torch.device("cpu")))
        return sum(sizes)

    plain, recomputing = (load_policy(base / "model", torch.float32) for _ in range(2))
    recomputing.recompute_layers()
    assert kept_elements(recomputing) < kept_elements(plain) / 3


def test_equal_rewards_that_the_critic_does_not_expect_stay_finite(base):
    run = ppo_alone(base, expression="3.7").train()
    assert run.result("ppo").outcome == Outcome.SUCCEEDED
    assert all(np.isfinite(list(step.values())).all() for step in run.metrics("ppo"))


@pytest.mark.parametrize(("reward", "score"), [("0", {}), ("3.7", {"normalize": True, "clipSigma": 2})])
def test_equal_rewards_give_zero_advantages(base, reward, score):
    run = ppo_alone(base, expression=reward, score=score).train()
    assert [step["policy_loss"] for step in run.metrics("ppo")] == pytest.approx([0] * 3, abs=1e-9)
    assert [step["grad_norm"] for step in run.metrics("ppo")] == [0] * 3
    torch.testing.assert_close(run.weights("ppo"), load_file(base / "model/model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("float('nan')", r"reward recorded gave nan.*for the response '.*' to the prompt '.+'"),
        ("float('-inf')", r"reward recorded gave -inf.*for the response"),
        ("'high'", r"reward recorded gave 'high'"),
        ("[1.0] * 99", r"gave 99 numbers for the response .* which has \d+ tokens"),
        ("[float('nan')] * len(ids)", r"gave nan, which is not a finite number"),
        ("1 / 0", r"reward recorded raised ZeroDivisionError: division by zero \(line 7\)"),
        ("1.0 for _ in 'xx'", r"must return a list of 8 numbers"),
    ],
)
def test_a_broken_reward_stops_the_run_before_any_update(base, monkeypatch, expression, message):
    monkeypatch.setattr(Learner, "step", lambda *_, **__: pytest.fail("the weights were touched"))
    run = ppo_alone(base, expression=expression)
    with pytest.raises(InvalidData, match=message):
        run.train()
    assert run.result("ppo") is None


def test_a_reward_that_runs_out_of_memory_is_not_blamed_on_the_data(base):
    with pytest.raises(MemoryError):
        ppo_alone(base, expression="bytearray(2**60)").train()


def test_functions_get_columns_and_may_abstain(base):
    rows = [{"prompt": "the film", "bonus": 2}, {"prompt": "a day", "other": "x"}]
    tiny.write_rows(base / "pairs.jsonl", rows)
    (base / "rewards.py").write_text(
        "import torch\n"
        "def bonus(prompts, completions, completion_ids, bonus, other): return bonus\n"
        "def words(prompts, **columns): return torch.tensor([len(prompt) for prompt in prompts])\n"
    )
    terms = [{"name": "b", "function": "rewards.py:bonus", "weight": 10}, {"name": "w", "function": "rewards.py:words"}]
    step = ppo_alone(base, maxSteps=1, batchSize=2, rewards=terms).train().metrics("ppo")[0]
    assert (step["reward/b"], step["reward/w"], step["reward"]) == (2, 6.5, 16.5)


@pytest.fixture
def loaded(monkeypatch):
    """The folders from which PPO loads policies and critics."""
    folders = {"load_policy": [], "load_scorer": []}
    for name, seen in folders.items():

        def spy(folder, *arguments, seen=seen, load=getattr(ppo_models, name), **options):  # noqa: B008
            seen.append(folder)
            return load(folder, *arguments, **options)

        monkeypatch.setattr(ppo_models, name, spy)
    return folders


@pytest.mark.parametrize(
    ("ppo", "policies", "critics"),
    [
        ({}, 2, 1),
        ({"lora": {}}, 1, 1),
        ({"kl": {"coefficient": 0}}, 1, 1),
        ({"critic": {"shared": True}}, 2, 0),
        ({"advantage": "grpo", "samplesPerPrompt": 2}, 2, 0),
        ({"advantage": "rloo", "samplesPerPrompt": 2, "kl": {"coefficient": 0}}, 1, 0),
    ],
)
def test_only_the_models_that_are_needed_are_loaded(base, loaded, ppo, policies, critics):
    step = ppo_alone(base, maxSteps=1, **ppo).train().metrics("ppo")[0]
    assert (len(loaded["load_policy"]), len(loaded["load_scorer"])) == (policies, critics)
    assert ("kl" in step) == ("kl" not in ppo)


def test_with_adapters_the_reference_is_the_base_model(base):
    settings = {"lora": {"rank": 4, "targetModules": ["v_proj"]}, "learningRate": 2e-2}
    run = ppo_alone(base, spec={"data": {"evalFraction": 0.1}}, **settings).train()
    start, end = (naive.load_language_model(folder) for folder in (base / "model", run.folder("ppo").model))
    encode = tiny.build_tokenizer().encode
    final = [(encode(prompt), response) for prompt, response in recording.rollouts(base, "job")[-1]]
    kl = np.mean([(naive.logprobs(end, *text) - naive.logprobs(start, *text)).sum().item() for text in final])
    assert abs(kl) > 0.05
    assert run.result("ppo").metrics["eval_kl"] == pytest.approx(kl, abs=1e-4)
    before = load_file(base / "model/model.safetensors")
    changed = {name for name, weight in run.weights("ppo").items() if not weight.equal(before[name])}
    assert changed == {f"model.layers.{layer}.self_attn.v_proj.weight" for layer in (0, 1)}


def test_a_reward_model_with_another_tokenizer_reads_text_and_is_not_the_critic(base, loaded):
    other = tiny.build_tokenizer(tiny.WORDS[::-1], adds_bos=True)
    tiny.write_model(base / "other", "gpt2", other)
    rewards = [{"name": "model", "phase": "reward"}, recording.write_reward(base, expression="0")]
    ppo = {"maxSteps": 1, "rewards": rewards}
    run = harness.train(base, phases=["reward", "ppo"], reward={"baseModel": "other"}, ppo=ppo)
    assert loaded["load_scorer"] == loaded["load_policy"][:1]
    scorer, endings = naive.load_classifier(run.folder("reward").model), []
    for step, evaluation in ((0, 0), (1, -1)):
        samples = [sample for sample in run.samples("ppo") if sample["step"] == step]
        for sample, (_, tokens) in zip(samples, recording.rollouts(base)[evaluation], strict=False):
            endings.append(tokens[-1] == 0)
            text = other.encode(f"{sample['prompt']} {sample['response']}") + [0] * endings[-1]
            score = naive.token_scores(scorer, text)[-1] - scorer.config.rlhf_score_offset
            assert sample["reward"] == pytest.approx(score.item(), abs=1e-5)
    assert set(endings) == {True, False}


def test_a_reward_model_reads_a_whole_answer_that_takes_it_more_tokens(base):
    tiny.write_model(base / "model", tokenizer=tiny.build_tokenizer([f"{word}~so" for word in tiny.WORDS]))
    other = tiny.build_tokenizer()
    other.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()  # three tokens for each of the policy's
    tiny.write_model(base / "other", tokenizer=other)
    run = harness.train(base, phases=["reward", "ppo"], reward={"baseModel": "other"}, ppo={"maxSteps": 1})
    scorer, sample = (
        naive.load_classifier(run.folder("reward").model),
        max(run.samples("ppo"), key=lambda s: len(s["response"])),
    )
    assert len(other.encode(sample["response"])) > 12
    ended_or_cut = naive.token_scores(scorer, [*other.encode(f"{sample['prompt']} {sample['response']}"), 0])[-2:]
    assert (ended_or_cut - scorer.config.rlhf_score_offset - sample["reward"]).abs().min() < 1e-5


def test_the_critic_starts_from_the_model_named(base, loaded):
    tiny.write_model(base / "critic", "gpt2")
    run = ppo_alone(base, maxSteps=1, critic={"model": "critic"}).train()
    assert [folder.name for folder in loaded["load_scorer"]] == [run.result("prepare").digests["ppo.critic.model"]]


def test_a_warm_up_that_outlasts_the_data_is_refused(base):
    with pytest.raises(InvalidSpec, match=r"critic\.warmupSteps is 10, but spec\.ppo\.epochs gives only 10 steps"):
        ppo_alone(base, maxSteps=None, critic={"warmupSteps": 10})


@pytest.mark.parametrize(("guard", "limit", "stage"), [("maxKl", 3.0, 2), ("minEntropy", 2.3, 3)])
def test_a_breach_ends_as_diverged_with_the_best_model_from_before(base, guard, limit, stage):
    settings = {"learningRate": 4e-3, "learningRateSchedule": "constant", "batchSize": 16, "kl": {"coefficient": 0.001}}
    reward = {"expression": "ids.count(4) - ids.count(5)"}
    spec = {"compute": {"zeroStage": stage}}
    run = ppo_alone(base, **reward, spec=spec, maxSteps=60, guards={guard: limit}, **settings).train()
    result, (*sound, breaching) = run.result("ppo"), run.metrics("ppo")
    assert (result.outcome, result.steps) == (Outcome.DIVERGED, breaching["step"])
    assert f"spec.ppo.guards.{guard}" in result.message
    assert breaching["kl"] > limit if guard == "maxKl" else breaching["entropy"] < limit
    # A step's reward measures the weights from before its update.
    best_steps = max(sound, key=lambda step: step["reward"])["step"] - 1
    assert best_steps > 0
    stopped_there = ppo_alone(base, "short", **reward, spec=spec, maxSteps=best_steps, **settings).train()
    torch.testing.assert_close(run.weights("ppo"), stopped_there.weights("ppo"), atol=0, rtol=0)


@pytest.mark.parametrize("stage", [0, 2])
def test_weights_that_overflow_end_as_diverged_with_a_finite_model(base, stage):
    run = ppo_alone(base, spec={"compute": {"zeroStage": stage}}, learningRate=1e39).train()
    assert run.result("ppo").outcome == Outcome.DIVERGED
    assert "not finite" in run.result("ppo").message
    torch.testing.assert_close(run.weights("ppo"), load_file(base / "model/model.safetensors"), atol=0, rtol=0)


def test_sft_that_overflows_ends_as_diverged_without_a_model(base):
    run = harness.train(base, sft={"learningRate": 1e39})
    assert run.result("sft").outcome == Outcome.DIVERGED
    assert run.metrics("sft")[-1]["loss"] is None
    assert not run.folder("sft").model.exists()
