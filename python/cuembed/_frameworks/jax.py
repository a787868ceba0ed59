import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._types import Array
from .base import TYPE_ALIASES, Adapter
from .host import narrow
from .numpy import dtype_for

# jnp.empty compiles a program for each new shape, which takes longer than copying this much.
_LARGEST_COPY_BYTES = 16 << 20


def _dtype_for(name: str) -> Any:
    available = jax.dtypes.canonicalize_dtype(dtype_for(name))
    if available != dtype_for(name) and name not in TYPE_ALIASES:
        raise TypeError(f"JAX has no {name} unless jax_enable_x64 is set")
    return available


def _device_of(array: Array) -> Any:
    (device,) = array.devices()
    return device


class JaxAdapter(Adapter):
    is_mutable = False
    name = "JAX"

    def namespace(self, like: Array) -> Any:
        return jnp

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        device, element = _device_of(like), _dtype_for(dtype)
        if device.platform == "cpu" or math.prod(shape) * element.itemsize <= _LARGEST_COPY_BYTES:
            return jax.device_put(np.empty(shape, element), device)
        return jnp.empty(shape, element, device=device)

    def astype(self, array: Array, dtype: str) -> Array:
        return array.astype(_dtype_for(dtype))

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        # This converts on the host, as JAX may have no int64 and would wrap. Its calls wait anyway.
        return self.from_list(array, np.asarray(array), integers, on_gpu)

    def contiguous(self, array: Array, dtype: str) -> Array:
        return jnp.array(array, _dtype_for(dtype))

    def upload(self, like: Array, host: Array) -> Array:
        if host.dtype == np.int64:
            host = narrow(host, _dtype_for("index").type)
        return jax.device_put(host, _device_of(like))


ADAPTER = JaxAdapter()
