"""A model's sizes, for the estimate of memory. No whole model is loaded for them."""

import copy
from collections import Counter
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rlhf_api.findings import ModelShape
from rlhf_trainer.models.lora import linear_layers
from rlhf_trainer.models.remote_code import TRUST_REMOTE_CODE

PROBE_TOKENS = 8


def measure_shape(probed: Any, config: Any) -> ModelShape:
    """`probed` is the model as prepare has loaded it, perhaps cut to its first layers; `config` is of the whole."""
    with torch.device("meta"):
        whole = type(probed)(copy.deepcopy(config))
    text, adaptable = config.get_text_config(), Counter[str]()
    for name in linear_layers(whole):
        adaptable[name.rpartition(".")[2]] += sum(whole.base_model.get_submodule(name).weight.shape)
    width, heads = whole.get_input_embeddings().embedding_dim, getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or getattr(text, "hidden_size", width) // heads
    return ModelShape(
        parameters=whole.num_parameters(),
        layers=text.num_hidden_layers,
        width=width,
        vocabulary=text.vocab_size,
        activations=_kept_for_backward(probed) // (PROBE_TOKENS * probed.config.get_text_config().num_hidden_layers),
        cached=2 * (getattr(text, "num_key_value_heads", None) or heads) * head_width,
        adaptable=adaptable,
    )


def classifier_shape(config: Any) -> ModelShape:
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=TRUST_REMOTE_CODE.get())
    return ModelShape(parameters=model.num_parameters())


@torch.enable_grad()
def _kept_for_backward(model: Any) -> int:
    """Counted as it happens, so it holds for any architecture."""
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def note(tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = tensor  # held, so that no other takes its address

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        model.base_model(input_ids=torch.arange(PROBE_TOKENS)[None] % 2, use_cache=False)
    return sum(tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in kept.values())
