"""Where pickle finds a fused function that its own name does not lead to, as after `tm.fuse(f)` or `with_options`.

It must stay a plain function, which is what torch.compile can follow, and pickle stores those by name alone. So it
gets a name in this module, and that name holds the call that makes it again.
"""

from __future__ import annotations

import base64
import itertools
import pickle
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

from tilemm.errors import TraceError

_VERSION = "1"
_named: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()
_numbers = itertools.count()  # pickle checks that a name leads to the very same object


def make_picklable(function: Callable[..., Any], make: Callable[[Any], Any], source: Any) -> None:
    """`make(source)` gives the function again. Under a decorator the source has lost its name to the function."""
    if not _has_a_name(source.func if isinstance(source, partial) else source):
        return
    try:
        call = base64.urlsafe_b64encode(pickle.dumps((make, source), protocol=4)).decode()
    except (pickle.PicklingError, AttributeError, TypeError):  # pickle will say so, if it is ever asked
        return
    name = ":".join((function.__name__.replace(".", "_"), _VERSION, str(next(_numbers)), call))
    function.__module__, function.__qualname__, _named[name] = __name__, name, function


def _has_a_name(function: Any) -> bool:
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    path = getattr(function, "__qualname__", "").split(".")
    return reduce(lambda holder, name: getattr(holder, name, None), path, module) is function


def __getattr__(name: str) -> Any:
    if known := _named.get(name):
        return known
    if name.count(":") < 3:
        raise AttributeError(name)
    _, version, _, call = name.rsplit(":", 3)
    if version != _VERSION:
        raise TraceError(f"This fused function was pickled in version {version} of the format. Upgrade tilemm.")
    make, source = pickle.loads(base64.urlsafe_b64decode(call))
    return make(source)
