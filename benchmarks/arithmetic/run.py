"""Trains by GRPO to add two numbers, and measures held-out accuracy before and after with plain transformers.

python benchmarks/arithmetic/run.py OUTPUT_FOLDER
"""

import argparse
import json
import random
import re
import shutil
import sys
from itertools import combinations_with_replacement
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(1, str(Path(__file__).parents[1]))

from measure import run_measured

from rlhf_api.runs import PhaseFolder
from rlhf_api.verdict import with_interval

HELD_OUT = 128
# Response lengths in tokens: the job's own limit, and a longer one that lets a model explain before it answers.
LIMITS = (16, 96)


def write_sums(folder):
    """Writes train.csv and test.csv, and returns the test rows. If 3 + 5 is held out, 5 + 3 is not trained on."""
    generator = random.Random(0)
    sums = [generator.sample(pair, 2) for pair in combinations_with_replacement(range(2, 50), 2)]
    generator.shuffle(sums)
    rows = [(f"What is {first} + {second}?", first + second) for first, second in sums]
    for name, part in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        (folder / f"{name}.csv").write_text("prompt,answer\n" + "".join(f"{text},{total}\n" for text, total in part))
    return rows[:HELD_OUT]


def greedy_accuracy(folder, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text, _ in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**prompts, max_new_tokens=max(LIMITS), do_sample=False)[:, prompts["input_ids"].shape[1] :]
    figures = {"example": [rows[0][0], tokenizer.decode(answers[0], skip_special_tokens=True)]}
    for limit in LIMITS:
        texts = tokenizer.batch_decode(answers[:, :limit], skip_special_tokens=True)
        right = sum(re.findall(r"\d+", text)[-1:] == [str(total)] for text, (_, total) in zip(texts, rows, strict=True))
        figures[f"within {limit} tokens"] = with_interval(right / len(rows), len(rows))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    rows = write_sums(folder)
    figures = run_measured(shutil.copy(Path(__file__).with_name("job.yaml"), folder), folder)
    run = folder / "arithmetic"
    sampled = PhaseFolder(run / "evaluate").read_result().metrics
    models = {"before": run / "inputs" / PhaseFolder(run / "prepare").read_result().digests["model"]}
    for side, model in (models | {"after": run / "ppo/model"}).items():
        figures[side] = {"sampled": with_interval(sampled[f"reward_{side}"], HELD_OUT), **greedy_accuracy(model, rows)}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
