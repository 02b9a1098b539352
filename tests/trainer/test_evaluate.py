"""The evaluate phase's metrics, checked against plain transformers and published confidence intervals."""

import statistics

import numpy as np
import pytest
from safetensors.torch import save_file

import harness
import naive
import recording
import tiny
from rlhf_api.outcomes import InvalidData, InvalidSpec, Outcome
from rlhf_api.verdict import wilson_interval
from rlhf_trainer.phases.comparison import diversity, length_share

GOOD_SHARE = "sum(4 <= token < 8 for token in ids) / len(ids)"


@pytest.mark.parametrize(
    ("hits", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_the_interval_is_that_of_newcombes_1998_examples(hits, count, expected):
    assert wilson_interval(hits / count, count) == pytest.approx(expected, abs=5e-5)


def test_the_share_of_length_is_what_a_fitted_line_leaves_out_of_its_intercept():
    generator = np.random.default_rng(0)
    growths = generator.integers(-5, 30, 200)
    gains = 1 + 0.1 * growths + generator.normal(size=200)
    assert length_share(gains, growths) == pytest.approx(1 - np.polyfit(growths, gains, 1)[1] / gains.mean())
    assert length_share(-gains, growths) is None


def test_diversity():
    assert (diversity([[1, 2, 0]] * 4), diversity([[1, 2], [2, 1]])) == (0.25, 1)


def test_dpo_is_compared_with_sft_by_the_judges_named(base):
    evaluate = {"prompts": 30, "temperature": 0.8, "rewards": [recording.write_reward(base, expression=GOOD_SHARE)]}
    dpo = {"maxSteps": 12, "batchSize": 8, "learningRate": 3e-3}
    run = harness.train(base, phases=["sft", "dpo", "evaluate"], data={"evalFraction": 0.4}, dpo=dpo, evaluate=evaluate)
    result, (before, after) = run.result("evaluate"), recording.rollouts(base)
    encode, metrics = tiny.build_tokenizer().encode, result.metrics
    trained = {tuple(run.table(use).segments(row)[0]) for use in ("sft", "dpo") for row in range(len(run.table(use)))}
    assert len({prompt for prompt, _ in after}) == metrics["prompts"] == 30
    assert not trained & {tuple(encode(prompt)) for prompt, _ in after}

    old, new = ([eval(GOOD_SHARE, {"ids": ids}) for _, ids in side] for side in (before, after))
    wins = [(one < other) + (one == other) / 2 for one, other in zip(old, new, strict=True)]
    start, end = (naive.load_language_model(run.folder(phase).model) for phase in ("sft", "dpo"))
    ratios = [
        naive.logprobs(end, encode(text), ids, 0.8) - naive.logprobs(start, encode(text), ids, 0.8)
        for text, ids in after
    ]
    expected = {
        "win_rate": statistics.fmean(wins),
        "ties": wins.count(0.5),
        "reward_before": statistics.fmean(old),
        "reward_after": statistics.fmean(new),
        "kl": statistics.fmean(ratio.sum().item() for ratio in ratios),
        "response_tokens_before": statistics.fmean(len(ids) for _, ids in before),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert result.message.startswith("The model got better.")
    assert "trained on" not in result.message
    assert "mostly length" not in result.message


def test_a_judge_that_was_trained_on_and_a_gain_in_length_are_called_out(base):
    reward = recording.write_reward(base, expression="-len(ids)")
    ppo = {
        "advantage": "rloo",
        "samplesPerPrompt": 4,
        "batchSize": 16,
        "maxSteps": 12,
        "learningRate": 5e-3,
        "rewards": [reward],
    }
    evaluate = {"rewards": [reward | {"name": "disguised", "weight": 2}]}
    message = (
        harness.train(base, phases=["ppo", "evaluate"], data={"evalFraction": 0.4}, ppo=ppo, evaluate=evaluate)
        .result("evaluate")
        .message
    )
    assert "The judge is a reward that the model was trained on" in message
    assert "The gain is mostly length" in message


def test_a_model_that_has_not_changed_ties_every_time(base):
    ppo = {"maxSteps": 1, "rewards": [recording.write_reward(base, expression="0")]}
    evaluate = {"rewards": [recording.write_reward(base, "judge")]}
    result = harness.train(base, phases=["ppo", "evaluate"], ppo=ppo, evaluate=evaluate).result("evaluate")
    assert [result.metrics[name] for name in ("win_rate", "ties", "kl")] == [0.5, 4, 0]
    assert result.message.startswith("No clear difference.")


def test_the_prompts_come_from_every_source(base):
    tiny.write_rows(
        base / "more.jsonl",
        (row | {"prompt": f"kind {row['prompt']}"} for row in harness.read_lines(base / "pairs.jsonl")),
    )
    data = {"sources": [{"path": "pairs.jsonl"}, {"path": "more.jsonl"}], "evalFraction": 0.5}
    evaluate = {"prompts": 20, "rewards": [recording.write_reward(base)]}
    run = harness.train(base, phases=["sft", "evaluate"], data=data, evaluate=evaluate)
    assert {sample["prompt"].startswith("kind") for sample in run.samples("evaluate")} == {True, False}


def test_with_nothing_to_hold_out_it_is_refused_if_listed_and_left_out_if_not(base):
    tiny.write_pairs(base / "pairs.jsonl", 3)
    assert "data.evaluate" not in harness.prepare(base).result("prepare").digests
    with pytest.raises(InvalidData, match="no prompt is left to hold out"):
        harness.prepare(base, phases=["sft", "reward", "ppo", "evaluate"])


@pytest.mark.usefixtures("fp16_anywhere")
def test_a_model_whose_outputs_are_not_finite_gets_no_verdict(base):
    spec = {"phases": ["sft", "evaluate"], "evaluate": {"rewards": [recording.write_reward(base)]}}
    run = harness.prepare(base, **spec)
    harness.run_phase(run.request("sft"))
    weights = {name: tensor.clone() for name, tensor in run.weights("sft").items()}
    weights["model.norm.weight"][0] = float("nan")
    save_file(weights, run.folder("sft").model / "model.safetensors", {"format": "pt"})

    in_fp16 = harness.prepare(base, **spec, compute={"precision": "fp16", "gpusPerNode": 1})
    with pytest.raises(InvalidSpec, match=r"spec\.compute\.precision: in fp16, kl is nan"):
        in_fp16.train()
    assert run.result("evaluate") is None

    result = run.train().result("evaluate")
    assert (result.outcome, result.metrics) == (Outcome.DIVERGED, {})
    assert "kl is nan" in result.message
