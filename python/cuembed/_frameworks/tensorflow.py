"""TensorFlow's tensors are immutable, though their capsules do not say so."""

from .generic import GenericAdapter


class TensorFlowAdapter(GenericAdapter):
    is_mutable = False
    name = "TensorFlow"


ADAPTER = TensorFlowAdapter()
