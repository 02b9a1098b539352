"""Recognises a file's layout (which column is the prompt, which the answers), and reads each row in that layout."""

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlhf_api.data import Columns, Use
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.conversation import (
    Conversation,
    Prompt,
    Turn,
    is_transcript,
    merged,
    message_turns,
    parsed,
    transcript_turns,
)
from rlhf_trainer.data.records import Record, Unusable

_USUAL_NAMES = {
    "prompt": ("prompt",),
    "response": ("response", "completion"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
}
# Alpaca's column names. They are read only if the row has no prompt column.
_INSTRUCTION_NAMES = {
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output",),
    "system": ("system",),
    "history": ("history",),
}

Found = dict[str, str]  # the column for each role, such as {"prompt": "Question"}


@dataclass(frozen=True)
class Layout:
    description: str
    roles: tuple[str, ...]  # the columns that it needs: the prompt's role first, then the answers'
    feeds: tuple[Use, ...]  # the uses that can train on it

    @property
    def answers(self) -> int:
        return 2 if "reward" in self.feeds else int("sft" in self.feeds)


_FROM_PAIRS: tuple[Use, ...] = ("sft", "dpo", "reward", "ppo")
PAIRS = Layout("pairs", ("prompt", "chosen", "rejected"), _FROM_PAIRS)
IMPLICIT_PAIRS = Layout("pairs with an implicit prompt", ("chosen", "rejected"), _FROM_PAIRS)
CONVERSATION_PAIRS = Layout("conversations with chosen and rejected", ("messages", "chosen", "rejected"), _FROM_PAIRS)
INSTRUCTION_PAIRS = Layout("instructions with chosen and rejected", ("instruction", "chosen", "rejected"), _FROM_PAIRS)
RESPONSES = Layout("prompts with responses", ("prompt", "response"), ("sft", "ppo"))
CONVERSATIONS = Layout("conversations", ("messages",), ("sft", "ppo"))
CONVERSATION_RESPONSES = Layout("conversations with responses", ("messages", "response"), ("sft", "ppo"))
INSTRUCTIONS = Layout("instructions with outputs", ("instruction", "response"), ("sft", "ppo"))
PROMPTS = Layout("prompts alone", ("prompt",), ("ppo",))
OPEN_CONVERSATIONS = Layout("conversations without answers", ("messages",), ("ppo",))
INSTRUCTIONS_ALONE = Layout("instructions alone", ("instruction",), ("ppo",))
TEXT = Layout("plain text", ("text",), ("pretrain",))

# For each kind of prompt column: the layouts with no answer, one answer, and two answers.
_LAYOUTS = {
    "prompt": (PROMPTS, RESPONSES, PAIRS),
    "messages": (OPEN_CONVERSATIONS, CONVERSATION_RESPONSES, CONVERSATION_PAIRS),
    "instruction": (INSTRUCTIONS_ALONE, INSTRUCTIONS, INSTRUCTION_PAIRS),
}


def known_names(columns: Columns) -> set[str]:
    usual = (name for names in (_USUAL_NAMES | _INSTRUCTION_NAMES).values() for name in names)
    return {*usual, *(name.strip().lower() for name in columns.model_dump(exclude_none=True).values())}


def find_columns(names: Collection[str], columns: Columns, where: str) -> Found:
    """Returns the column for each role. Letter case and spaces around a name are ignored."""
    named, found = columns.model_dump(exclude_none=True), {}
    for role, usual in _USUAL_NAMES.items():
        if role in named:
            matching = [name for name in names if name.strip().lower() == named[role].strip().lower()]
            matching = [named[role]] if named[role] in matching else matching
        else:
            matching = [name for name in names if name.strip().lower() in usual and name not in named.values()]
        if len(matching) > 1 and role != "messages":
            raise InvalidData(
                f"{where} has both {matching[0]} and {matching[1]}. "
                f"Choose with `columns: {{{role}: {matching[0]}}}` on this source."
            )
        if matching:
            found[role] = matching[0]
    if "prompt" not in found:
        for role, usual in _INSTRUCTION_NAMES.items():
            if name := next((name for name in names if name.strip().lower() in usual), None):
                found[role] = name
        if "instruction" in found and "output" in found:
            found.setdefault("response", found["output"])
    return found


def recognise(record: Record, columns: Columns, where: str, purpose: Use | None) -> Layout:
    """Returns the record's layout. If two layouts fit, the source's `columns` decides, and after that its `purpose`."""
    fields = record.fields
    found = find_columns(fields, columns, where)
    for role, name in columns.model_dump(exclude_none=True).items():
        if role not in found:
            raise InvalidData(
                f"{where} has no column {name}, which columns.{role} names. Its columns are {list_names(fields)}."
            )
    if "response" in found and all(fields.get(found.get(role, "")) is None for role in ("chosen", "rejected")):
        found = {role: name for role, name in found.items() if role not in ("chosen", "rejected")}
    answers = 2 if found.keys() & {"chosen", "rejected"} else int("response" in found)
    if "text" in found and "prompt" not in found and (columns.text or purpose == "pretrain"):
        return TEXT
    lead = next((role for role in _LAYOUTS if role in found), None)
    has_messages = "messages" in found and _is_dialogue(fields[found["messages"]])
    if columns.messages or (has_messages and purpose == "sft" and not answers and not columns.prompt):
        lead = "messages"
    if _is_by_column(fields):
        raise InvalidData(
            f"{where} holds whole columns, not a row. Save one object for each row; in pandas, with orient='records'."
        )
    spare = [name for name in fields if name not in found.values() or name == found.get("input")]
    if lead == "messages" and not answers and _has_answer(fields[found["messages"]]):
        layout = CONVERSATIONS
    elif lead is None and "chosen" in found and _holds_its_prompt(record, found, bool(spare)):
        layout = IMPLICIT_PAIRS
    elif lead is None and not answers and "text" in found:
        layout = TEXT
    else:
        layout = _LAYOUTS[lead or "prompt"][answers]
    for role in layout.roles:
        if role not in found:
            raise InvalidData(
                f"{where} has no {role} column. Its columns are {list_names(fields)}. {_fix(role, spare, fields)}"
            )
    return layout


def list_names(names: Collection[str]) -> str:
    return ", ".join(f"{name:.40}" for name in list(names)[:20]) or "none"


def _fix(role: str, spare: list[str], fields: dict[str, Any]) -> str:
    if texts := [name for name in spare if isinstance(fields[name], str)]:
        likeliest = next((name for name in texts if " " in fields[name]), texts[0])
        return f"If {likeliest:.40} holds it, add `columns: {{{role}: {likeliest:.40}}}` to this source."
    if lists := [name for name in spare if isinstance(fields[name], list)]:
        return (
            f"If {lists[0]:.40} is a conversation, add `columns: {{messages: {lists[0]:.40}}}` to this source. "
            "If it holds the rows, save that list alone as the file."
        )
    return "Add it."


def _holds_its_prompt(record: Record, found: Found, has_other_columns: bool) -> bool:
    """Returns whether chosen and rejected include the prompt, as in hh-rlhf.

    Conversations always do. Plain texts do if they start with the same words and no other column could be the prompt.
    """
    chosen, rejected = (record.fields.get(found.get(role, "")) for role in ("chosen", "rejected"))
    if _is_dialogue(chosen):
        return True
    return (
        not has_other_columns
        and isinstance(chosen, str)
        and isinstance(rejected, str)
        and bool(_shared_opening(chosen, rejected))
    )


def _shared_opening(chosen: str, rejected: str) -> str:
    """Returns the common prefix of both texts, up to its last space or line break so that no word is cut in two."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are not paths
    return shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]


def _is_by_column(fields: dict[str, Any]) -> bool:
    def is_column(value: Any) -> bool:
        if isinstance(value, dict):
            return bool(value) and all(key.isdecimal() for key in value)
        return isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)

    return len(fields) > 1 and all(map(is_column, fields.values()))


def _is_dialogue(value: Any) -> bool:
    return isinstance(parsed(value), list) or is_transcript(value)


def _has_answer(value: Any) -> bool:
    try:
        return _turns(parsed(value), "user")[-1][0] == "assistant"
    except (Unusable, IndexError):
        return True  # the row is dropped either way


def read_row(record: Record, layout: Layout, found: Found) -> tuple[Prompt, tuple[str, ...], bool]:
    """Returns the prompt, the answers, and whether consecutive turns by one speaker were joined."""

    def value(role: str) -> Any:
        given = record.fields.get(found.get(role, ""))
        if given is None and role in layout.roles:
            raise Unusable(f"it has no {role}")
        if isinstance(given, bool):
            raise Unusable(f"its {role} is not text")
        if isinstance(given, int | float):  # keep a number as it was written, so that 1.50 does not become 1.5
            return json.loads(record.json, parse_int=str, parse_float=str)[found[role]] if record.json else str(given)
        # These columns are expected to hold messages, so a string of JSON in them is parsed.
        return parsed(given) if role == "messages" or layout is IMPLICIT_PAIRS else given

    lead, *sides = map(value, layout.roles)
    if not all(isinstance(part, str | list | dict) for part in (lead, *sides)):
        raise Unusable("a value is not text")  # NaN
    if layout is IMPLICIT_PAIRS:
        return _implicit_pair(lead, sides[0])
    if layout is TEXT and not isinstance(lead, str):
        raise Unusable("its text is not text")
    if layout.roles[0] == "instruction":
        lead = _instruction(lead, value)
    if layout.roles[0] != "messages" and all(isinstance(part, str) for part in (lead, *sides)):
        return lead, tuple(sides), False
    if layout.roles[0] == "messages" and not _is_dialogue(lead):
        raise Unusable("its messages are not a list")
    before = _turns(lead, "user")
    if isinstance(system := value("system"), str) and system.strip() and before[:1] != [("system", system)]:
        before = [("system", system), *before]
    endings = [_turns(side, "assistant") for side in sides]
    # chosen and rejected may each repeat the whole conversation, or hold only the answer.
    wholes = [ending if any(role == "user" for role, _ in ending) else before + ending for ending in endings]
    return _from_dialogues(wholes or [before], layout.answers, is_transcript(lead))


def _turns(value: Any, role: str) -> list[Turn]:
    if is_transcript(value):
        return transcript_turns(value)
    return [(role, value)] if isinstance(value, str) else message_turns(value)


def _instruction(instruction: Any, value: Callable[[str], Any]) -> str | list[dict[str, Any]]:
    detail, history = value("input") or "", value("history") or []
    if isinstance(history, str):
        with suppress(ValueError, RecursionError):
            history = json.loads(history)
    if not isinstance(instruction, str) or not isinstance(detail, str):
        raise Unusable("its instruction or input is not text")
    text = f"{instruction}\n\n{detail}" if detail.strip() else instruction
    if not history and not value("system"):
        return text
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Unusable("its history is not a list of [question, answer]")
    said = [*(part for pair in history for part in pair), text]
    return [{"role": ("user", "assistant")[place % 2], "content": part} for place, part in enumerate(said)]


def _implicit_pair(chosen: Any, rejected: Any) -> tuple[Prompt, tuple[str, ...], bool]:
    if _is_dialogue(chosen) or not isinstance(chosen, str) or not isinstance(rejected, str):
        return _from_dialogues([_turns(side, "assistant") for side in (chosen, rejected)], 2, is_transcript(chosen))
    prompt = _shared_opening(chosen, rejected)
    return prompt, (chosen[len(prompt) :], rejected[len(prompt) :]), False


def _from_dialogues(sides: list[list[Turn]], answers: int, transcript: bool) -> tuple[Prompt, tuple[str, ...], bool]:
    if answers == 2 and not all(side and side[-1][0] == "assistant" for side in sides):
        raise Unusable("chosen or rejected does not end with the assistant's turn")
    if answers == 2 and sides[0][:-1] != sides[1][:-1]:
        raise Unusable("chosen and rejected differ before their last answer")
    if answers == 2 and not sides[0][-1][1].strip():
        raise Unusable("chosen is empty")
    turns, *others = map(merged, sides)
    spoke_twice = len(turns) < len(sides[0])
    # Turns after the last answer are not trained on, and a prompt without an answer must end with a user turn.
    while turns and turns[-1][0] != ("assistant" if answers else "user"):
        turns.pop()
    replies = tuple(side[-1][1] for side in (turns, *others)) if answers and turns else ()
    before = turns[:-1] if answers else turns
    if answers and not replies:
        raise Unusable("it has no assistant's turn")
    if not before or before[-1][0] != "user":
        raise Unusable("no user's turn comes before the answer")
    return Conversation(tuple(before), transcript), replies, spoke_twice
