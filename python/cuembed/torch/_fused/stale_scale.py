"""`GradScaler` leaves its scale on an optimizer whose step raises, and so spoils later steps."""

from functools import wraps
from typing import Any

from torch.optim import Optimizer


def forget_scaling(optimizer: Optimizer) -> None:
    vars(optimizer).pop("grad_scale", None)
    vars(optimizer).pop("found_inf", None)


def forget_scaling_on_failure(kind: Any) -> None:
    """Call this once PyTorch has wrapped the class's `step`, since a hook may be what raises."""
    with_hooks = kind.step
    if getattr(with_hooks, "_forgets_scaling", False):
        return

    @wraps(with_hooks)
    def step(self: Optimizer, *arguments: Any, **options: Any) -> Any:
        try:
            return with_hooks(self, *arguments, **options)
        except BaseException:
            forget_scaling(self)
            raise

    vars(step)["_forgets_scaling"] = True
    kind.step = step
