"""Counts the PPO steps to reach a target reward, with per-token rewards and with their sum given at the last token.

    python benchmarks/dense.py OUTPUT_FOLDER

Each token that contains the letter e earns a reward of 1. The target is half the maximum response length.
"""

import argparse
import json
import sys
from pathlib import Path

from measure import run_measured, write_job
from synthetic import write_synthetic_pairs

SEEDS = (1, 2, 3)
# Each case gives the model, the maximum response length in tokens, and the PPO settings.
CASES = {
    "tiny": ("model", 64, {"maxSteps": 200, "batchSize": 16, "learningRate": 1e-3, "critic": {"learningRate": 1e-2}}),
    "distilgpt2": (
        "distilbert/distilgpt2",
        24,
        {"maxSteps": 24, "batchSize": 8, "learningRate": 1e-4, "critic": {"shared": True, "learningRate": 1e-3}},
    ),
}
REWARDS = """
def dense(completion_ids, **_):
    return [[float("e" in TOKENIZER.decode(t, skip_special_tokens=True)) for t in ids] for ids in completion_ids]

def final(completion_ids, **_):
    return [sum(scores) for scores in dense(completion_ids)]
"""


def write_tiny_model(folder):
    """Saves a two-layer model with 1,000 synthetic words. A tenth contain an e, and EOS is as rare as any one word."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    import tiny

    words = [f"{'w' if number % 10 else 'e'}{number}" for number in range(1000)]
    tiny.write_model(folder, tokenizer=tiny.build_tokenizer(words), initializer_range=0.02)


def rewards_by_step(folder, case, function, seed):
    model, tokens, settings = CASES[case]
    source = str(folder / model) if (folder / model).is_dir() else model
    loading = f"import transformers\nTOKENIZER = transformers.AutoTokenizer.from_pretrained({source!r})\n"
    (folder / "rewards.py").write_text(loading + REWARDS)
    rewards = [{"name": "letter", "function": f"rewards.py:{function}"}]
    ppo = {**settings, "learningRateSchedule": "constant", "kl": {"coefficient": 0}, "rewards": rewards}
    data = {"sources": [{"path": "pairs.jsonl"}], "evalFraction": 0, "maxPromptTokens": 4, "maxResponseTokens": tokens}
    spec = {"model": model, "phases": ["ppo"], "seed": seed, "data": data, "ppo": ppo, "compute": {"precision": "fp32"}}
    run_measured(write_job(folder / "job.yaml", "dense", spec), folder)
    return [json.loads(line)["reward"] for line in (folder / "dense/ppo/metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    folder, lines = arguments.output.absolute(), []
    write_tiny_model(folder / "model")
    write_synthetic_pairs(folder / "pairs.jsonl", 200)
    for case in arguments.cases:
        for seed in SEEDS:
            for function in ("dense", "final"):
                rewards, level = rewards_by_step(folder, case, function, seed), CASES[case][1] / 2
                reached = next((step for step, got in enumerate(rewards, 1) if got >= level), f"over {len(rewards)}")
                lines.append(f"{case}, seed {seed}, {function}: {reached} steps; at the end {rewards[-1]:.1f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
