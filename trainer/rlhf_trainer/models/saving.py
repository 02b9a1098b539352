"""Saves a trained network as a plain Hugging Face model, which transformers loads without this package."""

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
    """Publishes the model, its tokenizer and its card as `folder`. `state` is the result of `Weights.export`.

    Only rank 0 has the fence and the full state. On the other ranks this does nothing.
    """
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
        # transformers scores the last token that is not padding. The score belongs to the end token, so that token
        # must not count as padding.
        pad = codec.tokenizer.pad_token_id
        plain.config.pad_token_id = None if pad in codec.stop_tokens else pad
    staged = fence.new_path()
    plain.save_pretrained(staged, state_dict=state)
    codec.tokenizer.save_pretrained(staged)
    (staged / "README.md").write_text(card, encoding="utf-8")
    fence.remove(folder)  # an earlier attempt may have saved a model and then ended before writing result.json
    fence.publish(staged, folder)


def _savable(settings: Any) -> Any:
    """Returns a copy of a generation config, or a default config if transformers would refuse to save it.

    Many published models have settings, such as top_p without do_sample, that transformers loads but will not save.
    """
    try:
        settings.validate(strict=True)
    except ValueError:
        return GenerationConfig(bos_token_id=settings.bos_token_id)
    return copy.deepcopy(settings)
