"""The estimate's arithmetic, against ZeRO's published figures. benchmarks/memory.py holds it against real peaks."""

from dataclasses import replace

import pytest
from ruamel.yaml import YAML

from rlhf_api.findings import Findings, Lengths, ModelShape, UseFindings
from rlhf_api.manifest import parse_spec
from rlhf_api.memory import Setup, estimate, smallest_change, with_default_stage
from rlhf_api.merge import merge

GIB = 2**30
SHAPE = ModelShape(
    parameters=7_500_000_000,
    layers=32,
    width=4096,
    vocabulary=128_000,
    activations=100_000,
    cached=2048,
    adaptable={"q_proj": 32 * 8192},
)
FINDINGS = Findings(
    sources=[],
    uses=dict.fromkeys(("sft", "ppo"), UseFindings(rows=1000, held_out_rows=0)),
    dropped={},
    models=dict.fromkeys(("policy", "critic", "reward"), SHAPE),
)


def case(phase, ranks, **fields):
    spec = parse_spec({"model": "m", "data": {"sources": [{"path": "a"}]}, **fields})
    return spec, phase, FINDINGS, Setup.of(spec, phase, on_gpu=True, ranks=ranks, weight_bytes=2)


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_model_states_are_those_of_the_zero_papers_first_figure(stage, gigabytes):
    found = estimate(*case("sft", 64, compute={"zeroStage": stage}))
    assert (found.weights + found.optimizer + found.gradients) / 1e9 == pytest.approx(gigabytes, abs=0.05)


@pytest.mark.parametrize(
    ("change", "gigabytes"),
    [
        # 16 slots x 32 layers x 2 bytes for each element of the state, less what the optimiser's step needed.
        pytest.param({"state": 10**8}, 102.4, id="a recurrent state for each response"),
        # 8,192 tokens x 128,000 logits x 12 bytes.
        pytest.param({"whole_logits": True}, 12.5, id="a head that is not computed in chunks"),
    ],
)
def test_what_a_batched_model_needs_counts_as_working_memory(change, gigabytes):
    spec, phase, findings, setup = case("ppo", 8, ppo={"batchSize": 256}, compute={"gradientCheckpointing": True})
    shape = SHAPE.model_copy(update={"path": "batched"})

    def working(policy):
        return estimate(
            spec, phase, findings.model_copy(update={"models": findings.models | {"policy": policy}}), setup
        ).working

    assert working(shape.model_copy(update=change)) - working(shape) == pytest.approx(gigabytes * 1e9, rel=0.15)


def test_the_peak_falls_by_what_the_zero_paper_saves_by_sharding_gradients():
    whole, sharded = (estimate(*case("sft", 64, compute={"zeroStage": stage})).total for stage in (1, 2))
    second_shard = 15 / 64  # which DeepSpeed keeps, and the paper does not count
    assert (whole - sharded) / 1e9 == pytest.approx(31.4 - 16.6 - second_shard, abs=0.1)


@pytest.mark.parametrize(
    ("ppo", "models"),
    [
        ({}, 4),
        ({"critic": {"shared": True}}, 3),
        ({"advantage": "grpo", "samplesPerPrompt": 2, "kl": {"coefficient": 0}}, 2),
    ],
)
def test_ppo_counts_the_models_that_it_loads(ppo, models):
    assert estimate(*case("ppo", 8, ppo=ppo)).weights == models * 15e9


@pytest.mark.parametrize(("phase", "ranks", "gib"), [("sft", 8, 32), ("sft", 1, 24), ("ppo", 8, 80), ("ppo", 1, 80)])
def test_the_suggested_change_fits_as_written_and_no_part_of_it_is_spare(phase, ranks, gib):
    def fits(changes):
        fields = {}
        for change in changes:
            path, value = change.split(": ")
            nested = YAML(typ="safe").load(value)
            for name in reversed(path.split(".")):
                nested = {name: nested}
            fields = merge(fields, nested, "spec")
        return estimate(*case(phase, ranks, **fields)).fits(gib * GIB)

    changes = smallest_change(*case(phase, ranks), gib * GIB)
    assert fits(changes)
    assert not any(fits(set(changes) - {spared}) for spared in changes)


def test_nothing_is_suggested_for_a_device_smaller_than_the_weights():
    assert smallest_change(*case("sft", 8), 8 * GIB) == []


@pytest.mark.parametrize(
    ("compute", "on_gpu", "ranks", "weight_bytes", "stage"),
    [
        pytest.param({}, False, 1, 4, 0, id="one CPU rank in fp32"),
        pytest.param({}, False, 1, 2, 0, id="one CPU rank in bf16"),
        pytest.param({}, False, 2, 2, 2, id="two ranks"),
        pytest.param({}, True, 1, 2, 2, id="a GPU"),
        pytest.param({"precision": "fp16", "gpusPerNode": 1}, False, 1, 2, 2, id="fp16"),
        pytest.param({"offload": ["optimizer"]}, False, 1, 2, 2, id="offload"),
        pytest.param({"zeroStage": 1}, False, 1, 2, 1, id="a stage that is set"),
    ],
)
def test_only_a_single_cpu_rank_starts_without_zero(compute, on_gpu, ranks, weight_bytes, stage):
    spec = case("sft", ranks, compute=compute)[0]
    assert Setup.of(spec, "sft", on_gpu=on_gpu, ranks=ranks, weight_bytes=weight_bytes).stage == stage


def test_an_unset_stage_is_3_only_where_2_would_not_fit():
    unset, chosen = case("ppo", 32), case("ppo", 32, compute={"zeroStage": 2})
    assert [with_default_stage(*unset, gib * GIB).stage for gib in (40, 141)] == [3, 2]
    assert with_default_stage(*chosen, 40 * GIB).stage == 2
    assert with_default_stage(*unset[:3], replace(unset[3], on_gpu=False), 40 * GIB).stage == 2


def test_a_teacher_is_sharded_and_is_loaded_even_with_lora():
    def needed(parameters):
        ppo = {"teacher": {"model": "t"}, "rewards": [], "lora": {}}
        spec, phase, findings, setup = case("ppo", 64, phases=["ppo"], ppo=ppo, compute={"zeroStage": 3})
        policy, teacher = (SHAPE.model_copy(update={"parameters": count}) for count in (10**9, parameters))
        return estimate(
            spec, phase, findings.model_copy(update={"models": {"policy": policy, "teacher": teacher}}), setup
        )

    assert needed(640 * 10**9).weights == 2 * (640 + 1) * 10**9 / 64
    assert needed(640 * 10**9).working > 2 * 2 * 640 * 10**9 / 32, "two of its 32 layers are gathered at a time"


TOOLS = {"environment": {"tools": ["tools.py:add"]}}
TOKEN_BYTES = SHAPE.layers * SHAPE.cached * 2


@pytest.mark.parametrize(
    ("phase", "on_gpu", "path", "kept_tokens"),
    [
        pytest.param("ppo", False, "packed", 32 * 1024, id="on a CPU, as many as the cache holds"),
        pytest.param("evaluate", False, "packed", 32 * 1024, id="in evaluate too"),
        pytest.param("ppo", True, "packed", 16 * 1024 * 15 / 60, id="on a GPU, 15% of memory beside the cache's 60%"),
        pytest.param("ppo", True, "batched", 0, id="the batched path keeps none"),
        pytest.param("sft", False, "packed", 0, id="sft plays no episodes"),
    ],
)
def test_episodes_that_wait_keep_their_keys_and_values(phase, on_gpu, path, kept_tokens):
    data = {"sources": [{"path": "a"}], "maxPromptTokens": 512, "maxResponseTokens": 512}
    findings = FINDINGS.model_copy(
        update={"models": dict.fromkeys(FINDINGS.models, SHAPE.model_copy(update={"path": path}))}
    )

    def sampling(ppo):
        spec, _, _, setup = case(phase, 8, data=data, ppo={"batchSize": 256, **ppo}, evaluate={"prompts": 256})
        return estimate(spec, phase, findings, replace(setup, on_gpu=on_gpu)).sampling

    assert sampling(TOOLS) - sampling({}) == pytest.approx(kept_tokens * TOKEN_BYTES)


def test_an_episode_may_fill_both_limits_however_short_its_row():
    def working(prompt_tokens, ppo):
        lengths = Lengths(median=0, percentile_95=0, longest=prompt_tokens, mean_kept=prompt_tokens, cut_fraction=0)
        uses = {"ppo": UseFindings(rows=1000, held_out_rows=0, prompt_lengths=lengths)}
        data = {"sources": [{"path": "a"}], "maxPromptTokens": 30_000, "maxResponseTokens": 2000}
        spec, phase, findings, setup = case("ppo", 64, data=data, ppo=ppo)
        return estimate(spec, phase, findings.model_copy(update={"uses": uses}), setup).working

    assert working(10, TOOLS) == working(30_000, {}) > 2 * working(10, {})
