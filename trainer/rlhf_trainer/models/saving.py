"""Writing a trained network as a plain Hugging Face model, which loads with none of our code."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.models.lora import merge_adapters
from rlhf_trainer.models.networks import Network, Policy
from rlhf_trainer.storage.fence import Fence


def save_model(
    fence: Fence | None, folder: Path, network: Network, state: dict[str, Tensor], codec: ChatTokenizer, card: str
) -> None:
    """Only the leader has the fence, and a `state` from `Weights.export`."""
    if not fence:
        return
    state = merge_adapters(network.model, state)
    config = copy.deepcopy(network.model.config)
    config._attn_implementation = None
    with torch.device("meta"):
        plain = type(network.model)(config).to(next(iter(state.values())).dtype)
    if isinstance(network, Policy):
        plain.generation_config = _savable(network.model.generation_config)
        plain.generation_config.eos_token_id = codec.stop_tokens
    else:
        # A plain classifier reads the last token that is not padding, and the score is at the end token.
        pad = codec.tokenizer.pad_token_id
        plain.config.pad_token_id = None if pad in codec.stop_tokens else pad
    staged = fence.new_path()
    plain.save_pretrained(staged, state_dict=state)
    codec.tokenizer.save_pretrained(staged)
    (staged / "README.md").write_text(card, encoding="utf-8")
    fence.remove(folder)  # left by an attempt that ended before its result.json
    fence.publish(staged, folder)


def _savable(settings: Any) -> Any:
    """Many published models have settings, such as top_p without do_sample, that transformers loads but won't save."""
    try:
        settings.validate(strict=True)
    except ValueError:
        return GenerationConfig(bos_token_id=settings.bos_token_id)
    return copy.deepcopy(settings)
