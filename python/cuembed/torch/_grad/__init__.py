"""A table's gradient between backward and a fused optimizer's step.

Backward only queues each lookup's output gradient and transpose. `values.py` has the forms that the
gradient takes, and `queue.py` holds its present value. `tensor.py` has the tensor in `.grad`, and
`operations.py` says what PyTorch's operations do with it. `adding.py` fills `.grad` table by table,
and `set_grads.py` for a whole collection at once.
"""

from .. import _private
from . import operations
from .adding import enqueue, new_gradient
from .tensor import QueuedGrad, is_queued

__all__ = ["QueuedGrad", "enqueue", "is_queued", "new_gradient"]

QueuedGrad._dispatch = staticmethod(operations.dispatch)
_private.allow_foreach(QueuedGrad)
