"""Shows a user's names, of data sets, methods and models, as the text that they are."""

import re

# An underscore inside a word is no markup, and is too common to escape.
MARKDOWN = re.compile(r"[\\|*`\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    """On one line. Control characters, and a file name's bytes that are no UTF-8, are escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def markdown(text: str) -> str:
    return MARKDOWN.sub(r"\\\g<0>", printable(text))
