"""Backward for a batch of output gradients, as `jacobian(vectorize=True)` passes."""

from collections.abc import Callable

from torch import Tensor
from torch.library import custom_op

from .. import _private

_tasks: dict[int, Callable[[Tensor], Tensor]] = {}


def is_batched(grad: Tensor) -> bool:
    return _private.is_batched(grad) or _private.is_in_functorch()


@custom_op("cuembed::run_task", mutates_args=())
def _run_task(grad_output: Tensor, task: int) -> Tensor:
    return _tasks[task](grad_output)


def for_each_gradient(task: Callable[[Tensor], Tensor], grad_outputs: Tensor) -> Tensor:
    """Kernels cannot read a batched tensor, but PyTorch runs an operator once for each member."""
    _tasks[id(task)] = task
    try:
        return _run_task(grad_outputs, id(task))
    finally:
        del _tasks[id(task)]
