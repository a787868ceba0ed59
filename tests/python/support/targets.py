"""A framework on a device, behind the few operations that tests need."""

import importlib
from functools import cache

import ml_dtypes
import numpy as np

import cuembed
from cuembed import _core
from cuembed._runtime import DEFERRED_ERRORS

FLOATS = ["float32", "float16", "bfloat16", "float64"]
SPIN_CYCLES = 100_000_000  # some 50 ms


class Unavailable(Exception):
    pass


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def type_name(array):
    return str(array.dtype).removeprefix("torch.")


def drain_errors():
    errors = []
    while True:
        try:
            cuembed.synchronize()
        except DEFERRED_ERRORS as error:
            errors.append(error)
        else:
            return errors


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unavailable(f"{name} is not installed") from None


class Target:
    on_gpu = False
    is_mutable = True
    floats = FLOATS

    def put(self, values, dtype=None):
        """A copy of a NumPy array or a list, in this framework."""
        host = np.asarray(values)
        return self.upload(host.astype(numpy_type(dtype) if dtype else host.dtype, order="C"))

    def nans(self, shape, dtype="float32"):
        return self.put(np.full(shape, np.nan), dtype)

    def get(self, array):
        """The values as float64 or int64, once it is certain that the array is this target's."""
        assert self.owns(array), f"got a {type(array)} on {getattr(array, 'device', 'the CPU')}"
        return self.download(array).astype(np.int64 if "int" in type_name(array) else np.float64)


class NumPy(Target):
    def __init__(self):
        self.xp = np

    def upload(self, host):
        return host

    def download(self, array):
        return array

    def owns(self, array):
        return type(array) is np.ndarray

    def zeros(self, shape, dtype):
        return np.zeros(shape, numpy_type(dtype))


class Torch(Target):
    def __init__(self, device):
        self.xp = require_module("torch")
        self.device = device
        self.on_gpu = device == "cuda"
        if self.on_gpu and not self.xp.cuda.is_available():
            raise Unavailable("PyTorch has no CUDA device")

    def upload(self, host):
        if host.dtype.name == "bfloat16":
            return self.upload(host.view(np.int16)).view(self.xp.bfloat16)
        return self.xp.from_numpy(host).to(self.device)

    def download(self, array):
        array = array.detach().cpu()
        return (array.float() if array.dtype == self.xp.bfloat16 else array).numpy()

    def owns(self, array):
        return type(array) is self.xp.Tensor and array.device.type == self.device

    def zeros(self, shape, dtype):
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def wait(self):
        self.xp.cuda.synchronize()

    def new_stream(self):
        return self.xp.cuda.Stream()

    def use(self, stream):
        return self.xp.cuda.stream(stream)

    def current_handle(self):
        return self.xp.cuda.current_stream().cuda_stream

    def spin(self):
        self.xp.cuda._sleep(SPIN_CYCLES)

    def capture(self, stream, work):
        """What `work` returns, and a function that replays it on `stream`."""
        graph = self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(graph, stream=stream):
            result = work()

        def replay():
            with self.use(stream):
                graph.replay()

        return result, replay


class CuPy(Target):
    on_gpu = True

    def __init__(self):
        self.xp = require_module("cupy")
        source = """extern "C" __global__ void spin(long long cycles) {
            for (const long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        self._spin = self.xp.RawKernel(source, "spin")

    def upload(self, host):
        return self.xp.asarray(host)

    def download(self, array):
        return array.get()

    def owns(self, array):
        return type(array) is self.xp.ndarray

    def wait(self):
        self.xp.cuda.Device().synchronize()

    def new_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def current_handle(self):
        return self.xp.cuda.get_current_stream().ptr

    def spin(self):
        self._spin((1,), (1,), (np.int64(SPIN_CYCLES),))

    def capture(self, stream, work):
        self.wait()
        with stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return result, lambda: graph.launch(stream)


class Jax(Target):
    is_mutable = False
    floats = FLOATS[:3]

    def __init__(self, platform):
        self.jax = require_module("jax")
        self.xp = self.jax.numpy
        self.on_gpu = platform == "cuda"
        try:
            self.device = self.jax.devices(platform)[0]
        except RuntimeError:
            raise Unavailable("JAX has no CUDA device") from None

    def upload(self, host):
        return self.jax.device_put(host, self.device)

    def download(self, array):
        return np.asarray(array)

    def owns(self, array):
        return isinstance(array, self.jax.Array) and array.devices() == {self.device}

    def wait(self):
        np.asarray(self.put([0]))


@cache
def why_no_gpu():
    if not _core.cuda_version:
        return "this build of cuembed is CPU-only"
    try:
        _core.describe_gpus()
    except RuntimeError as error:
        return f"there is no GPU: {error}"
    return None


@cache
def load(name):
    library, _, device = name.partition("-")
    if device == "cuda" and why_no_gpu():
        raise Unavailable(why_no_gpu())
    if library in ("torch", "jax"):
        return Torch(device) if library == "torch" else Jax(device)
    return CuPy() if library == "cupy" else NumPy()
