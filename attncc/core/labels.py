"""The names that users give to graphs, nodes, tensors and symbols. They are data: no symbol or path is made of one."""

import re

from attncc.core.errors import ArgumentError, ArgumentTypeError

MAX_LENGTH = 10_000  # so that it can name a member of a .npz file
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_RESERVED = re.compile("nodes\\[\\d+\\]\u00a0")  # see `attncc.compiler.signature.name_of`


def check_label(argument: str, label: object) -> str:
    if not isinstance(label, str):
        raise ArgumentTypeError(f"{argument} was {label!r:.60}; it must be a string")
    if not 0 < len(label) <= MAX_LENGTH:
        raise ArgumentError(f"{argument} was {label!r:.60}; it must not be empty, or pass {MAX_LENGTH} characters")
    if _NOT_TEXT.search(label):
        raise ArgumentError(f"{argument} was {label!r:.60}; it must be text, without NUL or lone surrogates")
    if _RESERVED.match(label):
        raise ArgumentError(f"{argument} was {label!r:.60}; names of that form stand for the results of nodes")
    return str(label)
