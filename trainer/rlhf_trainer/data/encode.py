"""Rows to tokens, for each use. A row that cannot teach anything is dropped, with its reason."""

from collections.abc import Callable
from dataclasses import replace

from rlhf_api.data import Data, Use
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.data.conversation import Conversation
from rlhf_trainer.data.records import Unusable as Unusable
from rlhf_trainer.data.sources import Row

Segments = list[list[int]]  # the prompt's tokens, then those of each answer


class PastLimit(Unusable):
    """The row is sound, but the spec's token limits leave nothing of it to learn from."""


def examples_of(use: Use, row: Row) -> list[Row]:
    """SFT learns each of the assistant's turns after all that came before it, framed just as it will be when asked."""
    if use != "sft" or not isinstance(prompt := row.prompt, Conversation):
        return [row]
    earlier = [
        replace(row, prompt=replace(prompt, turns=prompt.turns[:place]), answers=(content,))
        for place, (role, content) in enumerate(prompt.turns)
        if role == "assistant" and content.strip() and place and prompt.turns[place - 1][0] == "user"
    ]
    return [*earlier, row]


def encode_row(use: Use, row: Row, codec: ChatTokenizer, settings: Data, vocabulary: int) -> Segments:
    segments = _ENCODERS[use](row, codec, settings)
    # Some tokenizers, such as Gemma 3's, know a few tokens that their model does not.
    if (highest := max(map(max, segments))) >= vocabulary:
        raise Unusable(f"the model has no embedding for {codec.tokenizer.convert_ids_to_tokens(highest)}")
    return segments


def _prompt(row: Row, codec: ChatTokenizer, settings: Data) -> Segments:
    tokens, was_cut = codec.prompt(row.prompt)
    if was_cut and settings.long_prompts == "drop":
        raise PastLimit(f"the prompt is longer than maxPromptTokens ({settings.max_prompt_tokens})")
    return [tokens]


def _demonstration(row: Row, codec: ChatTokenizer, settings: Data) -> Segments:
    if not row.answers[0].strip():
        raise Unusable("the response is empty")
    return [*_prompt(row, codec, settings), codec.response(codec.lead(row.prompt) + row.answers[0])]


def _pair(row: Row, codec: ChatTokenizer, settings: Data) -> Segments:
    if not row.answers[0].strip():
        raise Unusable("chosen is empty")
    if row.answers[0] == row.answers[1]:
        raise Unusable("chosen and rejected are the same")
    chosen, rejected = (codec.response(codec.lead(row.prompt) + answer) for answer in row.answers)
    if chosen == rejected:
        raise PastLimit(f"chosen and rejected are the same within maxResponseTokens ({settings.max_response_tokens})")
    return [*_prompt(row, codec, settings), chosen, rejected]


def _document(row: Row, codec: ChatTokenizer, _: Data) -> Segments:
    if not str(row.prompt).strip():
        raise Unusable("the text is empty")
    tokens = codec.document(str(row.prompt))
    return [tokens[:1], tokens[1:]]


_ENCODERS: dict[Use, Callable[[Row, ChatTokenizer, Data], Segments]] = {
    "sft": _demonstration,
    "dpo": _pair,
    "reward": _pair,
    "ppo": _prompt,
    "eval": _prompt,
    "pretrain": _document,
}
