"""Prints to the terminal. Much of the text comes from models and data files, so control characters are escaped."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console

# Control characters other than the line feed, bidirectional overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    # Under a live display, sys.stdout is a proxy that has no encoding.
    encoding = getattr(sys.__stdout__, "encoding", "utf-8")
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None) -> None:
    # Never wrapped, so that paths and commands can be copied.
    console().print(printable(text), style=style, soft_wrap=True)


def say_section(title: str, lines: Iterable[str]) -> None:
    say(f"\n{title}", style="bold")
    for line in lines:
        say(f"  {line}")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def inform(text: str) -> None:
    """Prints progress, such as "sft started". It goes to standard error, so standard output holds only results."""
    console(stderr=True).print(printable(text), soft_wrap=True)


def warn(text: str) -> None:
    """Prints a warning or an error to standard error."""
    inform(text)
