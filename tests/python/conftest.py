import gc
import math
import os
import sys
from collections import Counter

import pytest

# Several workers share one GPU, and JAX would take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("CUEMBED_BLOCKING", None)
pytest.register_assert_rewrite("support")

from support import targets  # noqa: E402

import cuembed  # noqa: E402

# Each of these fixtures runs a test once on each of its targets.
TARGET_FIXTURES = {
    "framework": ["numpy", "torch-cpu", "jax-cpu", "torch-cuda", "cupy-cuda", "jax-cuda"],
    "mutable": ["numpy", "torch-cpu", "torch-cuda", "cupy-cuda"],
    "backend": ["numpy", "torch-cuda"],
    "pytorch": ["torch-cpu", "torch-cuda"],
    "jax_target": ["jax-cpu", "jax-cuda"],
    "gpu": ["torch-cuda", "cupy-cuda"],
    "torch_gpu": ["torch-cuda"],
    "cupy_gpu": ["cupy-cuda"],
    "jax_gpu": ["jax-cuda"],
}
# The most drawn cases in one test, so that xdist can share a long run out.
SHARD_CASES = 200


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, not skip, tests that find no GPU"
    )
    parser.addoption(
        "--imitate-gpu",
        choices=["a100", "l4", "rtx4090"],
        help="plan for that GPU's multiprocessors and shared memory, with no clusters",
    )
    parser.addoption(
        "--tune",
        action="append",
        default=[],
        metavar="KNOB=NUMBER",
        help="change the GPU's tuning, so that small inputs take the schedules of large ones",
    )
    parser.addoption(
        "--drawn-cases",
        type=int,
        default=2500,
        help="how many cases the test_drawn_* files draw in all, for each back end",
    )
    parser.addoption("--drawn-seed", type=int, default=0, help="another number draws other cases")


def pytest_configure(config):
    # Through the environment, it also reaches the processes that tests start.
    if name := config.getoption("--imitate-gpu"):
        os.environ["CUEMBED_IMITATE_GPU"] = name
    if changes := dict(change.split("=") for change in config.getoption("--tune")):
        knobs = cuembed._core.tuning_for(90)
        if unknown := changes.keys() - knobs.keys():
            raise pytest.UsageError(f"--tune: there is no knob {', '.join(unknown)}")
        cuembed._core.use_tuning(knobs | {name: int(n) for name, n in changes.items()})
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "drawn(percent): takes this part of --drawn-cases")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("drawn"):
        cases = math.ceil(metafunc.config.getoption("--drawn-cases") * marker.args[0] / 100)
        count = math.ceil(cases / SHARD_CASES)
        shards = [(number, len(range(number, cases, count))) for number in range(count)]
        metafunc.parametrize("shard", shards, ids=lambda shard: f"shard{shard[0]}")


def pytest_collection_modifyitems(items):
    """Every property gets a turn before any gets its next, in case a long run is cut short."""

    def turn(item):
        return item.callspec.params["shard"][0] if item.get_closest_marker("drawn") else 0

    items.sort(key=turn)


def pytest_terminal_summary(terminalreporter):
    counts = Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            counts.update(dict(report.user_properties).get("drawn_cases", {}))
    if counts:
        parts = [f"{count:,} on the {device}" for device, count in sorted(counts.items())]
        terminalreporter.write_line(f"drawn cases that ran and held: {', '.join(parts)}")


def leave_if_gpu_is_dead(target, config):
    """A kernel's crash would fail every later test of this process, and hide their own results."""
    try:
        target.wait()
    except RuntimeError as error:
        if hasattr(config, "workerinput"):
            os._exit(1)  # xdist reports the test and starts a new worker
        pytest.exit(f"the CUDA context is unusable: {error}", returncode=1)


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * ("-cuda" in name)) for name in names]


def load_target(name, config):
    try:
        return targets.load(name)
    except targets.Unavailable as reason:
        if "-cuda" in name and config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu: {reason}", pytrace=False)
        pytest.skip(str(reason))


def target_fixture(fixture_name, names):
    @pytest.fixture(name=fixture_name, params=marked(names))
    def fixture(request):
        target = load_target(request.param, request.config)
        yield target
        if target.on_gpu:
            leave_if_gpu_is_dead(target, request.config)
        assert targets.drain_errors() == [], "the test left errors that nobody has collected"

    return fixture


for _name, _targets in TARGET_FIXTURES.items():
    globals()[f"{_name}_fixture"] = target_fixture(_name, _targets)


@pytest.fixture(scope="session")
def ranks_of(request, tmp_path_factory):
    """The group of a name such as "gloo-cpu-3", whose processes last for all the tests."""
    from support.sharding.ranks import Ranks

    groups = {}

    def find(name):
        backend, device, size = name.split("-")
        load_target(f"torch-{device}", request.config)
        if name not in groups:
            groups[name] = Ranks(int(size), backend, device, tmp_path_factory.mktemp("ranks"))
        return groups[name]

    yield find
    for group in groups.values():
        group.stop()


def ranks_fixture(fixture_name, names):
    @pytest.fixture(name=fixture_name, params=marked(names))
    def fixture(request, ranks_of):
        return ranks_of(request.param)

    return fixture


every_ranks_fixture = ranks_fixture(
    "ranks", ["gloo-cpu-2", "gloo-cpu-3", "gloo-cpu-4", "nccl-cuda-1", "gloo-cuda-2"]
)
some_ranks_fixture = ranks_fixture("few_ranks", ["gloo-cpu-3", "gloo-cuda-2"])


@pytest.fixture(autouse=True, scope="module")
def freeze_older_objects():
    """The frameworks hold millions of objects, which every full collection would visit again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_pytorch():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


@pytest.fixture
def set_threads():
    before = cuembed.get_num_threads()
    yield cuembed.set_num_threads
    cuembed.set_num_threads(before)


@pytest.fixture
def x64():
    """Gives JAX its 64-bit types."""
    config = targets.require_module("jax").config
    config.update("jax_enable_x64", True)
    yield
    config.update("jax_enable_x64", False)
