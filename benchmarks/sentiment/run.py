"""Aligns distilgpt2 on film-review pairs, then has a classifier that training never saw judge the result.

    python benchmarks/sentiment/run.py PAIRS.jsonl OUTPUT_FOLDER

Everything after `rlhf run` uses plain transformers and none of the trainer's code.
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

sys.path.insert(0, str(Path(__file__).parents[1]))
from measure import run_measured

from rlhf_api.manifest import load_job
from rlhf_api.runs import PhaseFolder

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY_JUDGE = "openai-community/gpt2"
BATCH = 32


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def held_out_prompts(run):
    digest = PhaseFolder(run / "prepare").read_result().digests["data.ppo"]
    prompts = (note["prompt"] for note in read_lines(run / "inputs" / digest / "eval.jsonl"))
    return [prompt for prompt in dict.fromkeys(prompts) if prompt.strip()]


def continue_prompts(model, tokenizer, prompts, new_tokens):
    """Returns a sampled response to each prompt, as token ids. As in PPO, there is no top-k or top-p cut."""
    torch.manual_seed(0)
    responses = []
    for start in range(0, len(prompts), BATCH):
        batch = tokenizer.pad({"input_ids": prompts[start : start + BATCH]}, return_tensors="pt")
        rows = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=new_tokens)
        for row in rows[:, batch["input_ids"].shape[1] :].tolist():
            responses.append(row[: row.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in row else row)
    return responses


def logprob(model, prompt, response):
    logits = model(torch.tensor([prompt + response]), logits_to_keep=len(response) + 1).logits[0, :-1]
    return float(logits.log_softmax(-1)[range(len(response)), response].sum())


@torch.no_grad()
def judge(run, data):
    tokenizer = AutoTokenizer.from_pretrained(run / "sft/model", padding_side="left", pad_token="<|endoftext|>")
    prompts = [tokenizer(text)["input_ids"][-data.max_prompt_tokens :] for text in held_out_prompts(run)]
    models = {name: AutoModelForCausalLM.from_pretrained(run / name / "model").float() for name in ("sft", "ppo")}
    classifier, reader = pipeline("text-classification", JUDGE), AutoModelForCausalLM.from_pretrained(FLUENCY_JUDGE)
    figures = {"prompts": len(prompts)}
    for name, model in models.items():
        responses = continue_prompts(model, tokenizer, prompts, data.max_response_tokens)
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        pairs = list(zip(prompts, responses, strict=True))
        positive = sum(verdict["label"] == "POSITIVE" for verdict in classifier(texts)) / len(texts)
        figures[name] = {
            "positive": positive,
            "positive_standard_error": math.sqrt(positive * (1 - positive) / len(texts)),
            "gpt2_perplexity": math.exp(-sum(logprob(reader, *pair) for pair in pairs) / sum(map(len, responses))),
            "first_examples": [
                [tokenizer.decode(prompt), text] for prompt, text in zip(prompts[:6], texts, strict=False)
            ],
        }
    figures["kl"] = sum(logprob(models["ppo"], *pair) - logprob(models["sft"], *pair) for pair in pairs) / len(pairs)
    return figures


def plot(run, file):
    panels = [("sft", "loss"), ("reward", "accuracy"), ("ppo", "reward"), ("ppo", "kl")]
    figure, axes = plt.subplots(1, len(panels), figsize=(13, 3), layout="constrained")
    for axis, (phase, metric) in zip(axes, panels, strict=True):
        steps, held_out = read_lines(run / phase / "metrics.jsonl"), f"eval_{metric}"
        axis.plot([step["step"] for step in steps], [step[metric] for step in steps], label="training batch")
        points = [(0, PhaseFolder(run / phase).read_result().metrics[f"{held_out}_before"])]
        points += [(step["step"], step[held_out]) for step in steps if held_out in step]
        axis.plot(*zip(*points, strict=True), "o--", label="held out")
        axis.set(title=f"{phase}: {metric}", xlabel="step")
    axes[0].legend()
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", type=Path, help="JSONL with prompt, chosen (positive) and rejected (negative)")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    manifest = Path(shutil.copyfile(Path(__file__).with_name("job.yaml"), arguments.output / "job.yaml"))
    shutil.copyfile(arguments.pairs, arguments.output / "pairs.jsonl")

    figures = run_measured(manifest, arguments.output)
    job = load_job(manifest)
    run = arguments.output / job.name
    figures["reward_accuracy"] = PhaseFolder(run / "reward").read_result().metrics["eval_accuracy"]
    figures |= judge(run, job.spec.data)
    plot(run, arguments.output / "curves.png")
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
