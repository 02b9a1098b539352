"""A step does not depend on how it is split, and every rank makes the same collective calls whatever its share."""

from dataclasses import dataclass

import pytest
from transformers import AutoModelForCausalLM

import harness
import naive
import recording
import tiny

TOLERANCE = 1e-4
EVERYTHING = ["optimizer", "parameters", "frozen"]
# Weights this small would otherwise stay gathered for good, which those of a real model do not.
RELEASING = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}
ADAPTERS = {"lora": {"rank": 2}}
REUSING = {"batchSize": 4, "miniBatchSize": 4, "updateEpochs": 2, "samplesPerPrompt": 2, "entropyCoefficient": 0.1}
PAIRWISE = {"maxSteps": 3, "batchSize": 5, "learningRate": 3e-4}
# On two ranks, the second of three groups spans both.
GROUPS = {"batchSize": 9, "samplesPerPrompt": 3, "miniBatchSize": 3, "critic": None}
GRPO = {**GROUPS, "advantage": "grpo", "lossAverage": "sequence", "upperClipRange": 0.28}

# Batches of 7 and mini-batches of 2 never divide evenly, and leave one of three ranks with nothing.
COMMON = {
    "model": "tied",
    "data": {"evalFraction": 0.04, "maxResponseTokens": 8},
    "sft": {"batchSize": 7, "learningRate": 3e-4, "weightDecay": 0.1},
    "reward": {"batchSize": 2, "learningRate": 3e-4},
    "ppo": {
        "batchSize": 4,
        "miniBatchSize": 2,
        "learningRate": 3e-4,
        "emaDecay": 0.5,
        "critic": {"learningRate": 3e-4},
    },
}
RECIPES = {
    "full": {},
    "adapters": {
        "sft": ADAPTERS,
        "reward": ADAPTERS,
        "ppo": {**ADAPTERS, "critic": {"shared": True, "warmupSteps": 1}},
    },
    "dpo, then grpo": {"phases": ["dpo", "reward", "ppo", "evaluate"], "dpo": PAIRWISE, "ppo": GRPO},
    "the same with adapters, and rloo": {
        "phases": ["dpo", "reward", "ppo", "evaluate"],
        "dpo": PAIRWISE | ADAPTERS,
        "ppo": {**GROUPS, **ADAPTERS, "advantage": "rloo"},
    },
    "general": {"model": "general"},
    # With one mini-batch, the first update reuses the passes that scored it, unless they exceed microBatchTokens.
    "reused": {"ppo": REUSING},
    "reused adapters": {"ppo": {**REUSING, **ADAPTERS, "critic": {"shared": True, "warmupSteps": 1}}},
    # With one update and no KL in the reward, the updates' own passes score the responses.
    "one pass": {"ppo": {"miniBatchSize": 4, "kl": {"applyTo": "loss"}}},
}


@dataclass(frozen=True)
class Shape:
    recipe: str
    ranks: int
    compute: tuple = ()

    @property
    def name(self):
        return "-".join(str(part) for part in (self.recipe, self.ranks, *sum(self.compute, ())) if part is not True)


def shape(recipe, ranks, **compute):
    return Shape(recipe, ranks, tuple(compute.items()))


SHAPES = [
    shape("full", 1, microBatchTokens=1),
    shape("full", 1, zeroStage=0, gradientCheckpointing=True),
    shape("full", 2),
    shape("full", 2, zeroStage=0, microBatchTokens=20),
    shape("full", 2, zeroStage=1, offload=["optimizer"], microBatchTokens=20),
    shape("full", 2, offload=["optimizer", "frozen"], microBatchTokens=20),
    shape("full", 2, offload=EVERYTHING, gradientCheckpointing=True, microBatchTokens=30),
    shape("adapters", 2, zeroStage=3, gradientCheckpointing=True),
    shape("adapters", 2, microBatchTokens=20),
    shape("general", 2, zeroStage=3),
    shape("reused", 1, microBatchTokens=1),
    shape("reused", 2, offload=EVERYTHING, gradientCheckpointing=True),
    shape("reused adapters", 1, microBatchTokens=1),
    shape("reused adapters", 2, zeroStage=3),
    shape("dpo, then grpo", 2, microBatchTokens=20),
    shape("the same with adapters, and rloo", 2, zeroStage=3),
    shape("dpo, then grpo", 3, zeroStage=3),
    shape("full", 3, zeroStage=1),
    shape("full", 3, microBatchTokens=20, gradientCheckpointing=True),
    shape("full", 3, zeroStage=3),
    shape("one pass", 3, zeroStage=3, microBatchTokens=1),  # two ranks end with a dummy pass
]


def prepare(base, name, recipe, compute):
    if compute.get("zeroStage") == 3:
        compute = {**compute, "deepspeed": RELEASING}
    rewards = [{"name": "learnt", "phase": "reward"}, recording.write_reward(base, name)]
    spec = harness.merged(COMMON, harness.merged(RECIPES[recipe], {"compute": compute, "ppo": {"rewards": rewards}}))
    return harness.prepare(base, name, **spec)


@pytest.fixture(scope="module")
def trained(shared_base):
    """Trains a shape's run on first use, together with all others on as many ranks."""
    tiny.write_model(shared_base / "tied", tie_word_embeddings=True)
    tiny.write_model(shared_base / "general", "phi")
    runs = {}

    def get(wanted):
        if wanted.name not in runs:
            together = [other for other in SHAPES if other.ranks == wanted.ranks] if wanted.ranks > 1 else [wanted]
            for item in together:
                runs[item.name] = prepare(shared_base, f"run{len(runs)}", item.recipe, dict(item.compute))
            if wanted.ranks > 1:
                harness.train_on_ranks([runs[item.name] for item in together], wanted.ranks)
            else:
                runs[wanted.name].train()
        return runs[wanted.name]

    return get


@pytest.mark.parametrize("item", SHAPES, ids=lambda item: item.name)
def test_three_steps_agree_with_one_rank(trained, shared_base, item):
    expected, found = trained(shape(item.recipe, 1)), trained(item)
    responses = [recording.rollouts(shared_base, run.prepared.name) for run in (found, expected)]
    assert responses[0] == responses[1]
    is_judged = "evaluate" in found.prepared.spec.phases
    assert len(responses[0]) == 5 + 2 * is_judged  # three steps, two evaluations, and the verdict's two sides
    if is_judged:
        assert found.result("evaluate").metrics == pytest.approx(expected.result("evaluate").metrics, abs=1e-3)
    for phase in found.prepared.spec.trained:
        for ours, theirs in zip(found.learnt(phase), expected.learnt(phase), strict=True):
            assert ours == pytest.approx(theirs, abs=TOLERANCE, rel=TOLERANCE), phase
        load = naive.load_classifier if phase == "reward" else naive.load_language_model
        assert naive.output_gap(load(found.folder(phase).model), load(expected.folder(phase).model)) < TOLERANCE
    averages = (naive.load_language_model(run.folder("ppo").ema_model) for run in (found, expected))
    assert naive.output_gap(*averages) < TOLERANCE


def test_a_model_saved_from_zero_3_keeps_its_embeddings_tied(trained):
    run = trained(shape("full", 3, zeroStage=3))
    model, findings = AutoModelForCausalLM.from_pretrained(run.folder("ppo").model, output_loading_info=True)
    assert not any(findings.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head.weight" not in run.weights("ppo")
