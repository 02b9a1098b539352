"""Conversations: reading them from messages or a transcript, and carrying one beside a row's tokens."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rlhf_trainer.data.records import Unusable

Turn = tuple[str, str]  # system, user or assistant; and what is said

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
    """A prompt of several messages. The last is the user's."""

    turns: tuple[Turn, ...]
    transcript: bool = False  # written as one text, with Human: and Assistant: before each turn

    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns]

    def as_transcript(self) -> str:
        return "".join(f"\n\n{SPEAKERS[role]}: {content}" for role, content in self.turns) + "\n\nAssistant:"


Prompt = str | Conversation


def opening(prompt: Prompt) -> str:
    """What the user says first. Splits go by it, since conversations that branch share their earlier turns."""
    return prompt if isinstance(prompt, str) else next(content for role, content in prompt.turns if role == "user")


def as_given(prompt: Prompt) -> str | list[dict[str, str]]:
    """In the form that the data had it."""
    if isinstance(prompt, str):
        return prompt
    return prompt.as_transcript() if prompt.transcript else prompt.messages()


def shown(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(f"{role}: {content}" for role, content in prompt.turns)


def to_note(prompt: Prompt) -> dict[str, Any]:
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
    """From OpenAI's role and content, or ShareGPT's from and value."""
    return [_turn(message) for message in (messages if isinstance(messages, list) else [messages])]


def parsed(value: Any) -> Any:
    """Text that spells out messages, as JSON or as pandas prints them, becomes those. Anything else stays as it is."""
    if isinstance(value, str) and _OPENS_MESSAGES.match(value):
        # numpy prints no commas between a list's items.
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, Unusable):
                messages = json.loads(json.dumps(parse(value)))
                _turn(messages[0] if isinstance(messages, list) else messages)
                return messages
    return value


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """One speaker's turns in a row become one: many chat templates refuse anything else."""
    runs = groupby(turns, key=lambda turn: turn[0])
    return [(role, "\n\n".join(content for _, content in run if content)) for role, run in runs]


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise Unusable("a message is not an object with role and content, or from and value")
    # Parquet gives every message each key that any has.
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
