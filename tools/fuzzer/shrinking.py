"""Makes a finding's function shorter, in ways that change no value that stays. So its bounds still hold."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator

from fuzzer.drafts import Draft


def shrink(draft: Draft, still_fails: Callable[[Draft], bool]) -> None:
    """The last draft that `still_fails` accepts is the shortest."""
    while smaller := next(filter(still_fails, _smaller(draft)), None):
        draft = smaller


def _smaller(draft: Draft) -> Iterator[Draft]:
    if len(_pruned(draft).text) < len(draft.text):
        yield _pruned(draft)
    for result in draft.results:
        if others := [name for name in draft.results if name != result]:
            yield _pruned(_changed(draft, results=others))
    if len(draft.results) == 1:
        for name in (name for name in (*draft.live, *draft.rounded) if name in _names(draft.lines)):
            if len((earlier := _pruned(_changed(draft, results=[name]))).lines) < len(draft.lines):
                yield earlier
    for name, argument in draft.arguments.items():
        for field, plain in (("wants_gradient", False), ("margins", (0, 0)), ("column_major", False)):
            # A layout decides whether a reshape is a view, and so what a write changes.
            if getattr(argument, field) != plain and (field == "wants_gradient" or not _writes(draft)):
                yield _changed(draft, arguments=draft.arguments | {name: argument._replace(**{field: plain})})


def _changed(draft: Draft, **changes: object) -> Draft:
    changed = copy.copy(draft)
    vars(changed).update(changes)
    return changed


def _names(lines: list[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(lines)))


def _defined(line: str) -> set[str]:
    found = re.match(r"(\w+(?:, \w+)?) = ", line)
    return _names([found[1]]) if found else set()


def _writes(draft: Draft) -> bool:
    return not all(map(_defined, draft.lines))


def _pruned(draft: Draft) -> Draft:
    """Without the definitions, arguments and numbers that nothing uses."""
    lines: list[str] = []
    for line in reversed(draft.lines):
        if not _defined(line) or _defined(line) & _names([*lines, *draft.results]):
            lines.insert(0, line)
    used = _names([*lines, *draft.results])
    arguments, numbers = ({k: v for k, v in given.items() if k in used} for given in (draft.arguments, draft.numbers))
    return _changed(draft, lines=lines, arguments=arguments, numbers=numbers)
