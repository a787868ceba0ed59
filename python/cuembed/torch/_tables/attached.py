"""The base of the objects that this package keeps as attributes of a parameter."""

from collections import OrderedDict
from typing import Any


class Attachment:
    """Belongs to one tensor in one process, so it is not copied or pickled with the tensor."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy gets an empty OrderedDict, which torch.load accepts even with `weights_only`.
        return OrderedDict, ()
