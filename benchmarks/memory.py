"""Compares a CPU rank's measured peak memory with the estimate that `rlhf inspect` shows.

    python benchmarks/memory.py OUTPUT_FOLDER

Each case takes two steps on synthetic prompts of 8 to 64 tokens and answers of up to 32.
"""

import argparse
import shutil
from pathlib import Path

from measure import run_measured, write_job
from synthetic import write_synthetic_pairs

from rlhf_api.manifest import load_job
from rlhf_api.memory import MIB, estimate
from rlhf_api.merge import merge
from rlhf_api.runs import PhaseFolder
from rlhf_cli.inspection import setup_of

GPT2, LLAMA, NEOX = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
FP32, TWO_RANKS = {"precision": "fp32"}, {"precision": "fp32", "processesPerNode": 2}
GRPO = {"advantage": "grpo", "samplesPerPrompt": 8}
# Each case gives the model, the phase to measure, and that phase's settings.
CASES = {
    "ppo": (GPT2, "ppo", {}),
    "ppo, shared trunk": (GPT2, "ppo", {"critic": {"shared": True}}),
    "ppo, lora": (GPT2, "ppo", {"lora": {}}),
    "grpo, fp32": (GPT2, "ppo", {**GRPO, "compute": FP32}),
    "reward, fp32, ZeRO-0": (GPT2, "reward", {"compute": {**FP32, "zeroStage": 0}}),
    "sft, bf16, ZeRO-0, 2 rows": (GPT2, "sft", {"batchSize": 2, "compute": {"precision": "bf16", "zeroStage": 0}}),
    "sft, fp32, two ranks": (GPT2, "sft", {"compute": TWO_RANKS}),
    "sft, fp32, two ranks, ZeRO-3": (GPT2, "sft", {"compute": {**TWO_RANKS, "zeroStage": 3}}),
    "llama sft, fp32": (LLAMA, "sft", {"compute": FP32}),
    "llama sft, fp32, checkpointing": (LLAMA, "sft", {"compute": {**FP32, "gradientCheckpointing": True}}),
    "llama dpo, fp32, lora": (LLAMA, "dpo", {"lora": {}, "compute": FP32}),
    "llama dpo, 256-token passes": (LLAMA, "dpo", {"batchSize": 8, "compute": {"microBatchTokens": 256}}),
    "llama evaluate, fp32": (LLAMA, "evaluate", {"prompts": 32, "compute": FP32}),
    # The estimate's allowance for the allocator was fitted to the cases above, and not to these.
    "neox ppo, fp32": (NEOX, "ppo", {"compute": FP32}),
    "neox dpo, fp32, 64 pairs": (NEOX, "dpo", {"batchSize": 64, "compute": FP32}),
    "neox reward, two ranks": (NEOX, "reward", {"compute": {"processesPerNode": 2}}),
}


def write_manifest(folder, model, phase, settings, compute, **other_fields):
    """Writes a job that ends with `phase`. Earlier phases take one LoRA step, only to produce the models it needs."""
    data = {"evalFraction": 0, "shareRows": True, "maxPromptTokens": 64, "maxResponseTokens": 32}
    brief = {"maxSteps": 1, "batchSize": 2, "lora": {}}
    earlier = {"ppo": {"reward": brief}, "evaluate": {"sft": brief, "reward": brief}}.get(phase, {})
    own = settings if phase == "evaluate" else merge({"maxSteps": 2, "batchSize": 16}, settings, phase)
    spec = {
        "model": model,
        "phases": [*earlier, phase],
        "data": {"sources": [{"path": "pairs.jsonl"}], **data, "evalFraction": 0.5 * (phase == "evaluate")},
        "compute": compute,
    }
    write_synthetic_pairs(folder / "pairs.jsonl", 64, prompt=(8, 64), answer=(16, 31))
    return write_job(folder / "job.yaml", "memory", spec | earlier | {phase: own} | other_fields)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="for cases that set none")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    folder, lines = arguments.output, []
    folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        model, phase, settings = CASES[name]
        compute = {"precision": arguments.precision, "zeroStage": 2}
        manifest = write_manifest(folder, model, phase, settings, compute)
        for earlier in folder.glob(f"memory/{phase}-*"):
            shutil.rmtree(earlier)
        peak = run_measured(manifest, folder)["last_rank_peak_mib"]
        spec, findings = load_job(manifest).spec, PhaseFolder(folder / "memory/prepare").read_findings()
        expected = estimate(spec, phase, findings, setup_of(spec, phase, findings)).total / MIB
        lines.append(f"{name:<32}{peak:>6} MiB, estimated {expected:>5.0f}: {expected / peak - 1:+.0%}")
        print(lines[-1], flush=True)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
