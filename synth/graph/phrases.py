"""Patterns for the English of reference texts, which mostly leave their subject out."""

import re

FUNCTION_WORDS = (
    "a|an|the|of|for|in|on|at|to|by|from|with|without|as|or|and|but|that|which|who|whose|where|when"
    "|is|are|was|were|it|its|into|over|under|between|within|like|such|used|written|built|made|run"
)
ASIDES = re.compile(r"^(?:(?:\([^()]*\)|/[^/]*/|\[[^]]*\]|<[^<>]*>),? )*")
"""What a dictionary puts before a definition: other names, fields, and how the word is said."""
WORD = rf"(?!(?:{FUNCTION_WORDS}|not|no|never)\b)[\w./+'-]+"
PARTICIPLE = r"(?:[a-z]{2,}ed|written|built|made|sold|known|found|held|sent|given|taken|shown|kept)"

_NAME = r"[A-Z\d][\w./+'&-]*(?: (?:and |& )?[A-Z\d][\w./+'&-]*){0,6}"
_OBJECT = rf"(?:{_NAME},?|(?:the |an? )?{WORD}(?: {WORD}){{0,4}},)"
"""A name or a comma ends an object. After any other noun, a clause could be about that noun."""
_DETAIL = rf"(?:(?:{PARTICIPLE}|similar) )?(?:of|for|to|from|by|at|in|on) {_OBJECT} (?:and )?"
SUBJECT = (
    rf"(?:(?:An?|The) (?:{WORD},? ){{0,7}}(?:(?:which|that) (?:is|was) )?(?:{_DETAIL}){{0,3}})?"
    r"(?:(?:[Oo]riginally|[Ff]irst) )?"
)
"""The start of a definition, up to a point at which it is still about what it defines."""
