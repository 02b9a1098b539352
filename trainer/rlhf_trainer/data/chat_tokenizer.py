"""Text to tokens and back: the chat template, truncation, and the token that ends an answer."""

from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from rlhf_api.data import Data
from rlhf_api.outcomes import InvalidSpec
from rlhf_trainer.data.conversation import Conversation, Prompt, Turn
from rlhf_trainer.data.records import Unusable
from rlhf_trainer.runtime.remote_code import TRUST_REMOTE_CODE

_MARKER = "rlhf marker"
# What a template is told the date is. With the real one, the same rows would give other tokens, and keys, each day.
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
        # A prompt is framed to be fitted, and again to be measured.
        self.framed = lru_cache(maxsize=32)(self._framed)
        self.end_token = self._find_end_token()
        self.stop_tokens = list(dict.fromkeys([self.end_token, self.tokenizer.eos_token_id, *_model_stops(folder)]))
        self._stop_texts = tuple(filter(None, self.tokenizer.convert_ids_to_tokens(self.stop_tokens)))

    def prompt(self, text: Prompt) -> tuple[list[int], bool]:
        """The tokens, and whether any were lost: the oldest turns go first, then the start of the last."""
        limit = self._settings.max_prompt_tokens
        if len(tokens := self.framed(text)) <= limit:
            return tokens, False
        return self._newest_turns(text) or self._cut_from_the_left(text), True

    def lead(self, prompt: Prompt) -> str:
        """What comes between a prompt and its answer, and is the answer's to write."""
        return (
            " " if isinstance(prompt, Conversation) and prompt.transcript and not self.tokenizer.chat_template else ""
        )

    def response(self, text: str, ended: bool = True, limit: int | None = None) -> list[int]:
        """A whole answer ends in one end token. One that is cut gets none: the model must not learn to stop there."""
        while text.rstrip().endswith(self._stop_texts):
            text = next(text.rstrip().removesuffix(end) for end in self._stop_texts if text.rstrip().endswith(end))
        tokens = self._tokens(text)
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

    def _newest_turns(self, prompt: Prompt) -> list[int] | None:
        """As many as fit, after the system message. Where even the last does not, that message goes too."""
        if isinstance(prompt, str):
            return None
        turns, fitting = prompt.turns, None
        for system in dict.fromkeys([turns[:1] if turns[0][0] == "system" else (), ()]):
            for start in (place for place in reversed(range(len(turns))) if turns[place][0] == "user"):
                tokens = self.framed(replace(prompt, turns=system + turns[start:]))
                if len(tokens) > self._settings.max_prompt_tokens:
                    break
                fitting = tokens
            if fitting:
                break
        return fitting

    def _cut_from_the_left(self, prompt: Prompt) -> list[int]:
        """A template's frame is never cut."""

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
        else:
            try:
                # The template writes whatever opens a conversation, BOS included.
                tokens = self._tokens(self._render(turns, add_generation_prompt=True))
            except InvalidSpec as error:
                if len(turns) == 1:
                    raise
                raise Unusable(f"the chat template refuses it: {error.__context__!s:.100}") from None
        # The first token of a response needs one before it.
        bos = self.tokenizer.bos_token_id
        return tokens or [self.tokenizer.eos_token_id if bos is None else bos]

    def _plain(self, turns: list[Turn], transcript: bool) -> list[int]:
        """Prompt + response + EOS, for each exchange in turn. A transcript is its own text."""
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
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=FIXED_DATE + self.tokenizer.get_chat_template(),
            )
        except Exception as error:  # a template can raise anything
            raise InvalidSpec(
                f"The chat template fails: {error}. Check spec.data.chatTemplate and spec.data.systemPrompt."
            ) from None
        return text

    def _find_end_token(self) -> int:
        """The special token with which the template closes an assistant's turn, where it has one."""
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
