"""Someone else's words, made safe for a terminal and for any UTF-8 document."""

import re

# Control codes but tab and newline, lone surrogates, and the two non-characters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
