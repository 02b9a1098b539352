"""The steps that PPO takes to reach a set reward, given token by token or as the same sum at the end.

    python benchmarks/dense.py OUTPUT_FOLDER

distilgpt2 is rewarded for each of its 24 tokens that holds the letter e.
"""

import argparse
import json
from pathlib import Path

from measure import run_measured, write_job
from synthetic import write_synthetic_pairs

SEEDS = (1, 2, 3)
STEPS, TOKENS = 24, 24
LEVEL = 12  # half of the tokens
REWARDS = """
from transformers import AutoTokenizer

TOKENIZER = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

def dense(completion_ids, **_):
    return [[float("e" in TOKENIZER.decode(t, skip_special_tokens=True)) for t in ids] for ids in completion_ids]

def final(completion_ids, **_):
    return [sum(scores) for scores in dense(completion_ids)]
"""


def rewards_by_step(folder, function, seed):
    ppo = {
        "maxSteps": STEPS,
        "batchSize": 8,
        "learningRate": 1e-4,
        "learningRateSchedule": "constant",
        "kl": {"coefficient": 0},
        "critic": {"shared": True, "learningRate": 1e-3},
        "rewards": [{"name": "letter", "function": f"rewards.py:{function}"}],
    }
    data = {"sources": [{"path": "pairs.jsonl"}], "evalFraction": 0, "maxPromptTokens": 4, "maxResponseTokens": TOKENS}
    spec = {"model": "distilbert/distilgpt2", "phases": ["ppo"], "seed": seed, "data": data, "ppo": ppo}
    run_measured(write_job(folder / "job.yaml", "dense", spec | {"compute": {"precision": "fp32"}}), folder)
    return [json.loads(line)["reward"] for line in (folder / "dense/ppo/metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    write_synthetic_pairs(folder / "pairs.jsonl", 200)
    (folder / "rewards.py").write_text(REWARDS)
    lines = []
    for seed in SEEDS:
        for function in ("dense", "final"):
            rewards = rewards_by_step(folder, function, seed)
            reached = next((step for step, reward in enumerate(rewards, 1) if reward >= LEVEL), f"over {STEPS}")
            lines.append(
                f"seed {seed}  {function}  steps to {LEVEL}: {reached}  by step: {[round(r) for r in rewards]}"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
