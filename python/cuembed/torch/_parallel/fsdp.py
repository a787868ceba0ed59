"""Lets FSDP2 find the tensors in a collection's results.

It hooks a module's outputs, to gather the parameters again before their backward pass and to reduce
their gradients after it. PyTorch 2.13 looks for them only in dicts, tuples and dataclasses, and not
in what is registered as a pytree. It offers no hook for other classes, so its search is wrapped.
"""

from functools import wraps

from torch import Tensor

from .. import _private


def show_results_to_fsdp() -> None:
    """Does nothing unless the program has imported FSDP2. Importing it here would be slow."""
    module = _private.fsdp_state_module()
    collect = getattr(module, "collect_grad_tensors", None)
    if collect is None or hasattr(collect, "_knows_cuembed"):
        return

    @wraps(collect)
    def collect_grad_tensors(output: object) -> tuple[Tensor, ...]:
        return collect(_private.tree_leaves(output))

    vars(collect_grad_tensors)["_knows_cuembed"] = True
    module.collect_grad_tensors = collect_grad_tensors
