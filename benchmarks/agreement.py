"""Compares our DPO loss, and our GRPO advantages and loss, with those of TRL's trainers on the same model and tokens.

    python benchmarks/agreement.py OUTPUT_FOLDER

The script installs TRL in a separate virtual environment, and runs itself again there. It fails if a value or a
gradient differs by more than 1e-5.
"""

import copy
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
sys.path[1:1] = [str(ROOT / part) for part in ("api", "trainer", "tests/support", "benchmarks/speed")]

import torch  # noqa: E402
from datasets import Dataset  # noqa: E402
from sides import CURRENT_PEER, install_peer  # noqa: E402

import tiny  # noqa: E402
from rlhf_trainer import advantages, losses  # noqa: E402
from rlhf_trainer.batch import Exchange, Packed  # noqa: E402
from rlhf_trainer.models.loading import load_policy  # noqa: E402

TOLERANCE = 1e-5
PROMPTS = ["the film was", "a day", "so very quite the meal"]
GROUP, LONGEST, BETA, CLIP_RANGES, TEMPERATURE = 4, 9, 0.3, (0.2, 0.28), 0.8
# Each row gives our lossAverage and scaleGroups, then the matching loss_type and scale_rewards of TRL.
GRPO_VARIANTS = [
    ("token", True, "dapo", "group"),
    ("sequence", True, "grpo", "group"),
    ("constant", False, "dr_grpo", "none"),
]
OPTIONS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def write_models(folder):
    """Saves the reference, the old policy (which sampled) and the policy. Each is the previous model plus noise."""
    model = tiny.build_model()
    for name in ("reference", "old", "policy"):
        model.save_pretrained(folder / name)
        tiny.build_tokenizer(pad_token="<unk>").save_pretrained(folder / name)
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)


def our_logprobs(folder, exchanges, temperature=1.0):
    policy = load_policy(folder, torch.float32)
    return policy.model, policy(Packed.of(exchanges, torch.device("cpu")), temperature).logprobs


def gaps(ours, our_model, theirs, their_model):
    gradients = (
        torch.autograd.grad(*side)
        for side in [(ours, [*our_model.parameters()]), (theirs, [*their_model.parameters()])]
    )
    largest = max(float((one - other).abs().max()) for one, other in zip(*gradients, strict=True))
    return {"loss": abs(ours.item() - theirs.item()), "gradient": largest}


def compare_dpo(folder):
    from trl import DPOConfig, DPOTrainer

    rows = [{"prompt": text, "chosen": " good film", "rejected": f" {text} bad"} for text in PROMPTS]
    settings = DPOConfig(str(folder / "dpo"), beta=BETA, **OPTIONS)
    models = (tiny_model(folder / name) for name in ("policy", "reference"))
    tokenizer = tiny.build_tokenizer(pad_token="<unk>")
    peer = DPOTrainer(*models, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    theirs = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))

    exchanges = [
        Exchange(row["prompt_ids"], row[f"{side}_ids"]) for row in peer.train_dataset for side in ("chosen", "rejected")
    ]
    (model, logprobs), (_, reference) = (our_logprobs(folder / name, exchanges) for name in ("policy", "reference"))
    lengths = [len(item.response) for item in exchanges]
    whole = (advantages.sum_by_response(part, lengths).view(-1, 2) for part in (logprobs, reference.detach()))
    return gaps(losses.pairwise_loss(*losses.implicit_rewards(*whole, BETA).T).mean(), model, theirs, peer.model)


def compare_grpo(folder, average, scale, loss_type, scale_rewards):
    from trl import GRPOConfig, GRPOTrainer

    scored = []

    def reward(prompts, completion_ids, **_):
        # The first group's rewards are all equal, to cover a standard deviation of zero.
        scored[:] = [
            1.0 if text == PROMPTS[0] else sum(ids) % 7 / 3 for text, ids in zip(prompts, completion_ids, strict=True)
        ]
        return copy.copy(scored)

    settings = GRPOConfig(
        str(folder / "grpo"),
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * len(PROMPTS),
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        beta=BETA,
        epsilon=CLIP_RANGES[0],
        epsilon_high=CLIP_RANGES[1],
        loss_type=loss_type,
        scale_rewards=scale_rewards,
        **OPTIONS,
    )
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    peer = GRPOTrainer(
        str(folder / "policy"), reward, settings, prompts, processing_class=tiny.build_tokenizer(pad_token="<unk>")
    )
    peer.ref_model.load_state_dict(tiny_model(folder / "reference").state_dict())
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    batch = peer._generate_and_score_completions([{"prompt": text} for text in PROMPTS for _ in range(GROUP)])
    sides = [
        [ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    ]
    exchanges = [Exchange(*pair) for pair in zip(*sides, strict=True)]
    (model, logprobs), (_, old), (_, reference) = (
        our_logprobs(folder / name, exchanges, TEMPERATURE) for name in ("policy", "old", "reference")
    )
    old, reference, lengths = old.detach(), reference.detach(), [len(item.response) for item in exchanges]
    mask = batch["completion_mask"].bool()
    batch["old_per_token_logps"] = torch.zeros(mask.shape).masked_scatter(mask, old)
    theirs = peer.compute_loss(peer.model, batch)

    by_response = advantages.group_advantages(torch.tensor(scored).double().view(-1, GROUP), scale).flatten().float()
    weights, by_token = (
        values.repeat_interleave(torch.tensor(lengths))
        for values in (torch.tensor(losses.token_weights(lengths, average, LONGEST)), by_response)
    )
    terms = losses.policy_loss(logprobs, old, by_token, *CLIP_RANGES) + BETA * losses.kl_loss(logprobs, old, reference)
    if len(set(lengths)) < 2 or not 0 < losses.outside_clip_range(logprobs, old, *CLIP_RANGES).mean() < 1:
        sys.exit("The comparison is too weak: the responses have equal lengths, or all or no ratios are clipped.")
    return {"advantages": float((by_response - batch["advantages"]).abs().max())} | gaps(
        (weights * terms).mean(), model, theirs, peer.model
    )


def tiny_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def main():
    folder = Path(sys.argv[1]).absolute()
    if importlib.util.find_spec("trl") is None:
        sys.exit(subprocess.run([install_peer(folder, CURRENT_PEER), __file__, folder]).returncode)
    write_models(folder)
    results = {"dpo": compare_dpo(folder)} | {f"grpo, {row[0]}": compare_grpo(folder, *row) for row in GRPO_VARIANTS}
    for name, found in results.items():
        print(f"{name:<16}", *(f"{what} {gap:.1e}" for what, gap in found.items()), sep="  ")
    sys.exit(not all(gap <= TOLERANCE for found in results.values() for gap in found.values()))


if __name__ == "__main__":
    main()
