"""Names for live objects. What torch.compile runs while it traces can take only constants, such as these."""

import itertools
import weakref
from typing import Any

_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


def register(thing: Any) -> str:
    token = str(next(_serials))
    _objects[token] = thing
    return token


def find(token: str) -> Any:
    return _objects[token]
