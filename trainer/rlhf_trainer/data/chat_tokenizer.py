"""Turns text into token ids and back: applies the chat template, truncates, and adds the token that ends an answer."""

from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from rlhf_api.data import Data
from rlhf_api.outcomes import InvalidSpec
from rlhf_trainer.data.conversation import Conversation, Prompt, Turn
from rlhf_trainer.data.records import Unusable
from rlhf_trainer.data.template_limits import TemplatePastLimit, render_within_limits
from rlhf_trainer.data.truncation import newest_turns
from rlhf_trainer.runtime.remote_code import TRUST_REMOTE_CODE

_MARKER = "rlhf marker"
# Templates get a fixed date. With the real date, the same rows would give other tokens and cache keys each day.
_DATE_FILTERS = "".join(f"|replace('%{code}', '{datetime(2026, 1, 1):%{code}}')" for code in "aAbBdFHmMSyY")
FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}"


class ChatTokenizer:
    def __init__(self, folder: Path, settings: Data) -> None:
        self._settings = settings
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=TRUST_REMOTE_CODE.get())
        if settings.chat_template:
            self.tokenizer.chat_template = settings.chat_template
        if self.tokenizer.eos_token_id is None:
            raise ValueError("its tokenizer has no end-of-sequence token")
        bos = self.tokenizer.bos_token_id
        self._opening: list[int] = [bos] if self.tokenizer(_MARKER)["input_ids"][:1] == [bos] else []
        # "Framed" is rendered with the chat template and tokenised, uncut. Cached, since a prompt is also measured.
        self.framed = lru_cache(maxsize=32)(self._framed)
        self.end_token = self._find_end_token()
        self.stop_tokens = list(dict.fromkeys([self.end_token, self.tokenizer.eos_token_id, *_model_stops(folder)]))
        self._stop_texts = tuple(filter(None, self.tokenizer.convert_ids_to_tokens(self.stop_tokens)))

    def prompt(self, text: Prompt) -> tuple[list[int], bool]:
        """Returns the prompt's token ids, and whether the prompt was cut to fit maxPromptTokens.

        The oldest turns are dropped first, then the row's system message, then the start of the last turn.
        """
        limit = self._settings.max_prompt_tokens
        if len(tokens := self.framed(text)) <= limit:
            return tokens, False
        newest = None if isinstance(text, str) else newest_turns(text, self.framed, limit).tokens
        return newest or self.cut_from_the_left(text), True

    def lead(self, prompt: Prompt) -> str:
        """Returns the text to put before an answer: the space after a transcript's "Assistant:", otherwise nothing."""
        return (
            " " if isinstance(prompt, Conversation) and prompt.transcript and not self.tokenizer.chat_template else ""
        )

    def response(self, text: str, ended: bool = True, limit: int | None = None) -> list[int]:
        """Returns the answer's token ids, with exactly one end token.

        An answer that is cut at the limit gets no end token, because the model must not learn to stop there.
        """
        tokens = self._tokens(self._without_stop_texts(text))
        if ended or not tokens:
            tokens.append(self.end_token)
        return tokens[: limit or self._settings.max_response_tokens]

    def document(self, text: str) -> list[int]:
        tokens = [*self._opening, *self._tokens(text), self.tokenizer.eos_token_id]
        return tokens[: self._settings.max_prompt_tokens + self._settings.max_response_tokens]

    def has_ended(self, response: list[int]) -> bool:
        return response[-1] in self.stop_tokens

    def decode(self, response: list[int]) -> str:
        text: str = self.tokenizer.decode(response[:-1] if self.has_ended(response) else response, True)
        return text

    def shares_vocabulary(self, other: "ChatTokenizer") -> bool:
        return bool(self.tokenizer.get_vocab() == other.tokenizer.get_vocab())

    def encodes_like(self, other: "ChatTokenizer") -> bool:
        framing = [(codec.tokenizer.chat_template, codec._opening, codec.end_token) for codec in (self, other)]
        return framing[0] == framing[1] and self.shares_vocabulary(other)

    def _tokens(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return tokens

    def _without_stop_texts(self, text: str) -> str:
        """Removes any stop tokens that are written out at the end of an answer, and the whitespace after each."""
        kept = end = len(text)
        while True:
            while end and text[end - 1].isspace():
                end -= 1
            if not (stop := next((stop for stop in self._stop_texts if text.endswith(stop, 0, end)), None)):
                return text[:kept]
            kept = end = end - len(stop)

    def cut_from_the_left(self, prompt: Prompt) -> list[int]:
        """Returns the token ids of as much of the last turn's end as fits. The template's own tokens are never cut."""

        def framed(text: str) -> list[int]:
            return self.framed(text if isinstance(prompt, str) else replace(prompt, turns=(("user", text),)))

        limit, whole = self._settings.max_prompt_tokens, prompt if isinstance(prompt, str) else prompt.turns[-1][1]
        content, tokens = self._tokens(whole), framed(whole)
        while content:
            content = content[len(tokens) - limit :]
            # The cut may fall inside a character that takes several tokens.
            kept = self.tokenizer.decode(content).lstrip("\N{REPLACEMENT CHARACTER}")
            if len(tokens := framed(kept)) <= limit and content:
                return tokens
        raise InvalidSpec(
            f"spec.data.maxPromptTokens is {limit}, but the chat template, system prompt and opening token "
            f"alone take {len(framed(''))} tokens. Raise it."
        )

    def _framed(self, prompt: Prompt) -> list[int]:
        turns = [("user", prompt)] if isinstance(prompt, str) else list(prompt.turns)
        if not self.tokenizer.chat_template:
            tokens = self._plain(turns, isinstance(prompt, Conversation) and prompt.transcript)
        elif self._template_ignores_prompt:
            whose = "spec.data.chatTemplate" if self._settings.chat_template else "The model's chat template"
            raise InvalidSpec(
                f"{whose} leaves out the user's message, so the model would never see a prompt. Set "
                "spec.data.chatTemplate to the Jinja text of a template that writes each message's content. "
                "It does not take a template's name or a file's path."
            )
        else:
            try:
                # The template writes whatever opens a conversation, BOS included.
                tokens = self._tokens(self._render(turns, add_generation_prompt=True))
            except InvalidSpec as error:
                if len(turns) == 1 or isinstance(error, TemplatePastLimit):
                    raise
                raise Unusable(f"the chat template refuses it: {error.__context__!s:.100}") from None
        # A prompt cannot be empty: the response's first token is predicted from the token before it.
        bos = self.tokenizer.bos_token_id
        return tokens or [self.tokenizer.eos_token_id if bos is None else bos]

    @cached_property
    def _template_ignores_prompt(self) -> bool:
        first, second = (self._render([("user", text)], add_generation_prompt=True) for text in ("?", _MARKER))
        return first == second

    def _plain(self, turns: list[Turn], transcript: bool) -> list[int]:
        """Without a template, each exchange is prompt + response + EOS. A transcript keeps its speaker labels."""
        system = turns.pop(0)[1] if turns[0][0] == "system" else self._settings.system_prompt
        if transcript:
            turns = [("user", Conversation(tuple(turns)).as_transcript())]
        if system:
            turns[0] = turns[0][0], f"{system}\n\n{turns[0][1]}"
        tokens: list[int] = []
        for role, content in turns:
            tokens += self._tokens(content) + [self.end_token] * (role == "assistant")
        return tokens if tokens[:1] == self._opening else self._opening + tokens

    def _render(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        ours = self._settings.system_prompt
        system = [("system", ours)] if ours and turns[0][0] != "system" else []
        messages = [{"role": role, "content": content} for role, content in [*system, *turns]]

        def render() -> str:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=FIXED_DATE + self.tokenizer.get_chat_template(),
            )
            return text

        try:
            return render_within_limits(render, [message["content"] for message in messages])
        except TemplatePastLimit:
            raise
        except Exception as error:  # a template can raise anything
            raise InvalidSpec(
                f"The chat template fails: {error}. Check spec.data.chatTemplate and spec.data.systemPrompt."
            ) from None

    def _find_end_token(self) -> int:
        """Returns the special token that closes an assistant turn in the template, such as <|im_end|>, or else EOS."""
        if self.tokenizer.chat_template:
            _, marker, closing = self._render([("user", "?"), ("assistant", _MARKER)], False).rpartition(_MARKER)
            first = self._tokens(closing.strip())[:1] if marker else []
            if first and getattr(self.tokenizer.added_tokens_decoder.get(first[0]), "special", False):
                return first[0]
        end: int = self.tokenizer.eos_token_id
        return end


def _model_stops(folder: Path) -> list[int]:
    if not (folder / "generation_config.json").exists():
        return []
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


Codec = ChatTokenizer  # the released name
