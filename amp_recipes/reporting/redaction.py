"""Take out of a message what should not leave the machine: folders, and whatever it quotes of the data."""

import re

_WORD = r"[^\s/\\\"<>|]"
# A folder's name may hold spaces, but the end of a sentence ends a path.
_FOLDER = rf"{_WORD}+(?:(?<![.,;:]) {_WORD}+)*[/\\]+"
_SHARE = r"(?<![\w\\])\\\\(?=\\*[\w.$?-]+\\)"
# A URL, a drive, a home, a share, or a slash that follows no name and no shortening, such as transformers/.../
_ROOT = rf"\b[a-zA-Z][\w+]*://+|\b[a-zA-Z]:[/\\]+|(?<![\w<])~\w*/|{_SHARE}|(?<![\w<>/)\]…])(?<!/\.\.\.)/+"
_PATH = re.compile(rf"(?P<root>{_ROOT})(?P<folders>(?:{_FOLDER})*)(?P<name>{_WORD}+)")
_HOMES = re.compile(r"(?:^|[/\\])(?:home|users)[/\\]+$", re.IGNORECASE)
# An exception may quote anything, so its text goes, up to the guard's own last sentence or the end of the line.
_EXCEPTION = re.compile(
    r"((?:failed with|then raised|itself failed:|could not be saved:) [\w.]+): .*?"
    r"(?=\. The same (?:step|call) (?:runs|is finite) in fp32\.$|$)",
    re.MULTILINE,
)
_VALUES = re.compile(r"(?<= stands out), with a value of size \S+(?=\.)|(?<= would )turn \S+ into \S+(?=\.)")


def redacted(message: str) -> str:
    """Return a message without sample values and the texts of exceptions, and with only the last part of each path."""
    message = _EXCEPTION.sub(lambda match: match[1] + ("." if match[0].endswith(".") else ""), message)
    message = _VALUES.sub(lambda match: "change them" if match[0].startswith("turn") else "", message)
    return without_folders(message)


def without_folders(text: str) -> str:
    return _PATH.sub(_last_part, text)


def _last_part(path: re.Match[str]) -> str:
    names_a_user = _HOMES.search(path["folders"]) or ("://" in path["root"] and not path["folders"])
    return "…" if names_a_user else f"…/{path['name']}"
