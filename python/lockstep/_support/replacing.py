"""Changes attributes for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """A method that is replaced on an object comes before the overrides of every subclass."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
