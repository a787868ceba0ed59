"""Tables under PyTorch's `DistributedDataParallel` and FSDP2, and a rank's clean exit."""

from . import gloo_exit  # noqa: F401
