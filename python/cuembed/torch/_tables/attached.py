"""What the package keeps on a parameter, for as long as that lives."""

from collections import OrderedDict
from typing import Any


class Attachment:
    """Belongs to one tensor in one process, so it is not copied or pickled with the tensor."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Something empty that torch.load accepts by default.
        return OrderedDict, ()
