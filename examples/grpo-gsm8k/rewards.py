import re


def ends_with_its_answer(completions, **_):
    """1 for a response that gives one answer, on its last line."""
    return [float(text.count("####") == 1 and bool(re.search(r"#### \S+\s*$", text))) for text in completions]
