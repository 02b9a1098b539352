"""Reads conversations from lists of messages or from transcripts, and stores them as metadata beside a row's tokens."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rlhf_trainer.data.records import Unusable

Turn = tuple[str, str]  # (role, content), where the role is system, user or assistant

SPEAKERS = {"user": "Human", "assistant": "Assistant"}

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_OPENS_MESSAGES = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


@dataclass(frozen=True)
class Conversation:
    """A prompt made of chat messages. The last message is always the user's."""

    turns: tuple[Turn, ...]
    transcript: bool = False  # the data had it as one text, with "Human:" or "Assistant:" before each turn

    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns]

    def as_transcript(self) -> str:
        return "".join(f"\n\n{SPEAKERS[role]}: {content}" for role, content in self.turns) + "\n\nAssistant:"


Prompt = str | Conversation


def opening(prompt: Prompt) -> str:
    """Returns the first user turn. Rows are split by it, since branches of a conversation share their early turns."""
    return prompt if isinstance(prompt, str) else next(content for role, content in prompt.turns if role == "user")


def as_given(prompt: Prompt) -> str | list[dict[str, str]]:
    """Returns the prompt in the form that the data had: a text, a transcript, or a list of messages."""
    if isinstance(prompt, str):
        return prompt
    return prompt.as_transcript() if prompt.transcript else prompt.messages()


def shown(prompt: Prompt) -> str:
    """Returns the prompt as readable text, with "role: content" for each turn of a conversation."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{role}: {content}" for role, content in prompt.turns)


def to_note(prompt: Prompt) -> dict[str, Any]:
    """Returns the prompt as JSON metadata for a table row. `from_note` reverses it."""
    details = {} if isinstance(prompt, str) else {"turns": prompt.turns, "transcript": prompt.transcript}
    return {"prompt": shown(prompt), **details}


def from_note(note: dict[str, Any]) -> Prompt:
    if "turns" not in note:
        return str(note["prompt"])
    return Conversation(tuple((role, content) for role, content in note["turns"]), note["transcript"])


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPEAKER.match(value))


def transcript_turns(text: str) -> list[Turn]:
    _, *parts = _SPEAKER.split(text)
    return [(_ROLES[speaker.lower()], said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def message_turns(messages: Any) -> list[Turn]:
    """Reads messages in OpenAI's form (role and content) or in ShareGPT's (from and value)."""
    return [_turn(message) for message in (messages if isinstance(messages, list) else [messages])]


def parsed(value: Any) -> Any:
    """Parses a string that holds messages, as JSON or as pandas prints them. Returns any other value unchanged."""
    if isinstance(value, str) and _OPENS_MESSAGES.match(value):
        # numpy prints no commas between a list's items.
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, Unusable):
                messages = json.loads(json.dumps(parse(value)))
                _turn(messages[0] if isinstance(messages, list) else messages)
                return messages
    return value


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """Joins consecutive turns by the same speaker, because many chat templates require the roles to alternate."""
    runs = groupby(turns, key=lambda turn: turn[0])
    return [(role, "\n\n".join(content for _, content in run if content)) for role, run in runs]


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise Unusable("a message is not an object with role and content, or from and value")
    # Parquet gives every message the keys of all messages, with null where a message has no value.
    fields = {name.strip().lower(): value for name, value in message.items() if value is not None}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if fields.get("tool_calls") or fields.get("function_call"):
        raise Unusable("it calls a tool, which is not supported")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise Unusable("a message's role is not system, user or assistant")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if isinstance(content, bool) or not isinstance(content, str | int | float):
        raise Unusable("a message's content is not text")
    return _ROLES[role.strip().lower()], str(content)
