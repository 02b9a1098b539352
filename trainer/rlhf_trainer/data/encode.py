"""Tokenises rows for each use (sft, dpo, reward and so on). A row that cannot be trained on raises Unusable."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rlhf_api.data import Data, Use
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.data.conversation import Conversation, Prompt
from rlhf_trainer.data.growing_prompts import GrowingPrompts
from rlhf_trainer.data.records import Unusable as Unusable  # a released name of this module; import it from records
from rlhf_trainer.data.sources import Row

Segments = list[list[int]]  # the prompt's token ids, then each answer's
_Fit = Callable[[Prompt], tuple[list[int], bool]]  # returns a prompt's token ids, and whether the prompt was cut


class PastLimit(Unusable):
    """The row is valid, but is dropped because of the spec's token limits. It does not count as a faulty row."""


def samples_of(use: Use, row: Row) -> Iterator[Row]:
    """Yields the row's training samples. For SFT, each assistant turn is one, with the earlier turns as its prompt."""
    if use == "sft" and isinstance(prompt := row.prompt, Conversation):
        for position, (role, content) in enumerate(prompt.turns):
            if role == "assistant" and content.strip() and position and prompt.turns[position - 1][0] == "user":
                yield replace(row, prompt=replace(prompt, turns=prompt.turns[:position]), answers=(content,))
    yield row


def examples_of(use: Use, row: Row) -> list[Row]:
    """Returns `samples_of` as a list."""
    return list(samples_of(use, row))


def encode_samples(
    use: Use, row: Row, codec: ChatTokenizer, settings: Data, vocabulary: int
) -> list[tuple[Segments, int]]:
    """Returns, for each of `samples_of(use, row)`, its segments and the length of its prompt before any cut."""
    prompts = GrowingPrompts(codec, row.prompt, settings.max_prompt_tokens)
    return [
        (_encode(use, sample, codec, settings, vocabulary, prompts.fit), prompts.uncut_length)
        for sample in samples_of(use, row)
    ]


def encode_row(use: Use, row: Row, codec: ChatTokenizer, settings: Data, vocabulary: int) -> Segments:
    """Returns the segments of a single sample. `vocabulary` is the size of the model's embedding."""
    return _encode(use, row, codec, settings, vocabulary, codec.prompt)


def _encode(use: Use, row: Row, codec: ChatTokenizer, settings: Data, vocabulary: int, fit: _Fit) -> Segments:
    segments = _ENCODERS[use](row, codec, settings, fit)
    # Some tokenizers, such as Gemma 3's, know a few tokens that their model has no embedding for.
    if (highest := max(map(max, segments))) >= vocabulary:
        raise Unusable(f"the model has no embedding for {codec.tokenizer.convert_ids_to_tokens(highest)}")
    return segments


def _prompt(row: Row, _codec: ChatTokenizer, settings: Data, fit: _Fit) -> Segments:
    tokens, was_cut = fit(row.prompt)
    if was_cut and settings.long_prompts == "drop":
        raise PastLimit(f"the prompt is longer than maxPromptTokens ({settings.max_prompt_tokens})")
    return [tokens]


def _demonstration(row: Row, codec: ChatTokenizer, settings: Data, fit: _Fit) -> Segments:
    if not row.answers[0].strip():
        raise Unusable("the response is empty")
    return [*_prompt(row, codec, settings, fit), codec.response(codec.lead(row.prompt) + row.answers[0])]


def _pair(row: Row, codec: ChatTokenizer, settings: Data, fit: _Fit) -> Segments:
    if not row.answers[0].strip():
        raise Unusable("chosen is empty")
    if row.answers[0] == row.answers[1]:
        raise Unusable("chosen and rejected are the same")
    chosen, rejected = (codec.response(codec.lead(row.prompt) + answer) for answer in row.answers)
    if chosen == rejected:
        raise PastLimit(f"chosen and rejected are the same within maxResponseTokens ({settings.max_response_tokens})")
    return [*_prompt(row, codec, settings, fit), chosen, rejected]


def _document(row: Row, codec: ChatTokenizer, _settings: Data, _fit: _Fit) -> Segments:
    if not str(row.prompt).strip():
        raise Unusable("the text is empty")
    tokens = codec.document(str(row.prompt))
    return [tokens[:1], tokens[1:]]


_ENCODERS: dict[Use, Callable[[Row, ChatTokenizer, Data, _Fit], Segments]] = {
    "sft": _demonstration,
    "dpo": _pair,
    "reward": _pair,
    "ppo": _prompt,
    "eval": _prompt,
    "pretrain": _document,
}
