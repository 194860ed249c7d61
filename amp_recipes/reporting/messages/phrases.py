"""How messages name things: lists, shares, ops, lines, modules and pins."""

import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from amp_recipes.incident import Position
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_MOST_LISTED = 8
_OPS_IN_WORDS = {"_to_copy": "a cast", "to": "a cast", "type_as": "a cast", "lift_fresh": "a constant", None: "an op"}


def as_text(text: str) -> str:
    """Escape what does not print, as Python does, so that a name can neither steer a terminal nor begin a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def message_of(*lines: str) -> str:
    """Join a headline and its indented lines, without the empty ones. Each stays one line, whatever names it holds."""
    return "\n  ".join(as_text(line) for line in lines if line)


def listing(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return as_text(", ".join(map(str, items[:_MOST_LISTED]))) + more


def counted(count: int, noun: str, plural_ending: str = "s") -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}{plural_ending}"


def shortened(items: list[str], most: int) -> list[str]:
    """Return at most that many items, of which the last may be "and 3 more"."""
    return items if len(items) <= most else [*items[: most - 1], f"and {len(items) - most + 1} more"]


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0%", "%")


def position_in_words(position: Position) -> str:
    named = zip(("epoch", "batch"), position, strict=True)
    return ", ".join(f"{name} {number}" for name, number in named if number is not None)


def line_of(site: Site) -> str:
    """Return words such as ``" at model.py:12"``. A library's file comes with its package, since names repeat."""
    if site.source is None:
        return ""
    *folders, name = PurePath(site.source).parts
    roots = [index for index, folder in enumerate(folders) if folder in ("site-packages", "dist-packages")]
    package = folders[roots[-1] + 1 :] if roots else []
    if len(package) > 1:
        package = [package[0], "..."]
    return f" at {'/'.join([*package, name])}"


def operation(origin: Origin) -> str:
    op = _OPS_IN_WORDS.get(origin.site.op, origin.site.op)
    if origin.kind is OriginKind.UNSEEN:
        op = "code outside torch's ops (a custom kernel, or memory that nothing wrote)"
    if origin.site.in_backward:
        return f"{op}{line_of(origin.site)}, in the backward pass,"
    return f"{'the gradient of ' if origin.backward else ''}{op}{line_of(origin.site)}"


def path_in_words(path: str, noun: str = "step") -> str:
    """Return a module's path for a message. A bare number would not read as a module."""
    return f"module {path!r}" if path.isdigit() else as_text(path) or f"the {noun}'s own code"


def module_in_words(site: Site, tree: ModuleTree, noun: str = "step") -> str:
    """Return a path with its class; for the model's own code, the method if the line lies in one."""
    if path := site.module:
        kind = f" ({type(tree.modules[path]).__name__})" if path in tree.modules else ""
        return f"{path_in_words(path)}{kind}"
    return method_of_root(site, tree) or path_in_words("", noun)


def method_of_root(site: Site, tree: ModuleTree) -> str | None:
    """Name the method of the model itself in which the site's line lies, if there is one."""
    for base in type(tree.root).__mro__:
        for name, member in vars(base).items():
            code = getattr(member, "__code__", None)
            if code is not None and any(site.source == f"{code.co_filename}:{line}" for *_, line in code.co_lines()):
                return f"{base.__name__}.{name}"
    return None


def describe_pins(pins: Mapping[str, str], noun: str = "step") -> str:
    def describe(path: str, scope: str) -> str:
        if scope == "no_float8":
            return f"{path_in_words(path)} (only out of float8)"
        if scope == "all":
            return path_in_words(path) if path else "the whole model"
        return f"{path_in_words(path)} (without its children)" if path else path_in_words(path, noun)

    return listing([describe(*pin) for pin in pins.items()])


def pins_as_code(pins: Mapping[str, str]) -> str:
    """Return a Python literal. JSON's own escape of a character beyond U+FFFF would be read as two characters."""
    return as_text(json.dumps(list(pins) if set(pins.values()) == {"all"} else dict(pins), ensure_ascii=False))
