"""What is timed: each workload is a manifest with its models and data, in a folder of its own."""

import gzip
import json
import random
import re

import torch
from huggingface_hub import snapshot_download
from synthetic import WORDS, write_rows, write_synthetic_pairs
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

# Two control characters, which distilgpt2 never writes. With the first as its EOS, every response has its full length.
UNWRITTEN_TOKENS = 188, 189
# A trainer that groups by length sorts this many batches at a time.
SORTED_BATCHES = 50

_OPT = {"model_type": "opt", "num_hidden_layers": 24}
SHAPES = {
    "opt-1.3b": {**_OPT, "hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32},
    "opt-350m": {**_OPT, "hidden_size": 1024, "ffn_dim": 4096, "num_attention_heads": 16},
    "llama-0.5b": {
        "model_type": "llama",
        "num_hidden_layers": 24,
        "hidden_size": 1280,
        "intermediate_size": 3584,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
}
VOCABULARY = 50272


def fixed(folder, _):
    source = _download("distilbert/distilgpt2")
    end, pad = UNWRITTEN_TOKENS
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    model.config.eos_token_id = model.generation_config.eos_token_id = end
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    lengths = [8 + round(56 * row / 15) for row in range(16)]
    return _ppo(folder, "model", [_synthetic(length, row) for row, length in enumerate(lengths)], 64, 32), pad


def grouped(folder, _):
    """As `fixed`, but 8 responses to each of 4 prompts, scored by a function. The reference stays."""
    spec, pad = fixed(folder, None)
    write_rows(folder / "prompts.jsonl", ({"prompt": _synthetic(16 * row, row)} for row in range(1, 5)))
    (folder / "reward.py").write_text("def score(completions, **_):\n    return [len(text) for text in completions]\n")
    rewards = [{"name": "length", "function": "reward.py:score"}]
    ppo = {"advantage": "grpo", "samplesPerPrompt": 8, "batchSize": 32, "rewards": rewards}
    return spec | {"phases": ["ppo"], "data": spec["data"] | {"sources": [{"path": "prompts.jsonl"}]}, "ppo": ppo}, pad


def ragged(folder, transcripts):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, prompts = AutoTokenizer.from_pretrained(_download(name)), []
    for row in _pairs(transcripts):
        # The template opens the first turn and closes the last, so the turns between are written in its words.
        text = row["prompt"].removeprefix("\n\nHuman: ").removesuffix("\n\nAssistant:")
        for speaker, role in {"Human": "user", "Assistant": "assistant"}.items():
            text = text.replace(f"\n\n{speaker}: ", f"<|im_end|>\n<|im_start|>{role}\n")
        framed = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        if len(framed["input_ids"]) <= 256:
            prompts.append(text)
        if len(prompts) == 8:
            break
    return _ppo(folder, name, prompts, 256, 128), tokenizer.convert_tokens_to_ids("<|endoftext|>")


def supervised(phase, folder, transcripts, batches=7, size=16):
    """Batches taken evenly from rows sorted by length, so that a peer which groups by length pads as little as ever."""
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(_download(name))

    def length(row):
        sides = ["chosen"] if phase == "sft" else ["chosen", "rejected"]
        return max(len(tokenizer(row["prompt"] + row[side], verbose=False)["input_ids"]) for side in sides)

    rows = sorted([row for row in _pairs(transcripts) if length(row) < 256][: SORTED_BATCHES * size], key=length)
    starts = [int((batch + 0.5) * SORTED_BATCHES / batches) * size for batch in range(batches)]
    write_rows(folder / "pairs.jsonl", (row for start in starts for row in rows[start : start + size]))
    data = {"sources": [{"path": "pairs.jsonl"}], "evalFraction": 0}
    return {"model": name, "phases": [phase], "data": data, phase: {"batchSize": size}}, UNWRITTEN_TOKENS[1]


def from_config(policy, scorer, folder, _):
    """Random weights, and 32 prompts of 256 tokens with 256 new ones. It needs no network."""
    words = ["<eos>", "<pad>", *WORDS]
    words += [f"w{number}" for number in range(VOCABULARY - len(words))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[-1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in {policy, scorer}:
        config = AutoConfig.for_model(**SHAPES[name], vocab_size=VOCABULARY, eos_token_id=0, pad_token_id=1)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
        PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder / name)
    spec = _ppo(folder, policy, [_synthetic(256, row) for row in range(32)], 256, 256)
    spec["reward"]["baseModel"] = scorer
    return spec, 1


def _ppo(folder, model, prompts, prompt_tokens, response_tokens):
    """Every step answers all the prompts, so that neither trainer's shuffling matters."""
    write_rows(folder / "prompts.jsonl", ({"prompt": prompt} for prompt in prompts))
    write_synthetic_pairs(folder / "pairs.jsonl", 2)
    sources = [{"path": "prompts.jsonl", "use": ["ppo"]}, {"path": "pairs.jsonl", "use": ["reward"]}]
    limits = {"maxPromptTokens": prompt_tokens, "maxResponseTokens": response_tokens}
    return {
        "model": model,
        "phases": ["reward", "ppo"],
        "data": {"sources": sources, "evalFraction": 0, **limits},
        "reward": {"maxSteps": 1, "batchSize": 2},
        "ppo": {"batchSize": len(prompts)},
    }


def _pairs(transcripts):
    """hh-rlhf's rows in a random order, each cut before its last answer."""
    with gzip.open(transcripts, "rt") as lines:
        rows = list(map(json.loads, lines))
    random.Random(0).shuffle(rows)
    for row in rows:
        sides = (re.fullmatch(r"(.*\n\nAssistant:)(.*)", row[side], re.DOTALL) for side in ("chosen", "rejected"))
        (prompt, chosen), (other_prompt, rejected) = (side.groups() for side in sides)
        if prompt == other_prompt and chosen.strip() and chosen != rejected:
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _synthetic(tokens, seed):
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=tokens))


def _download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"])
