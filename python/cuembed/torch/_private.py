"""Every private name of PyTorch that this package uses, checked when it is imported.

A release of PyTorch that lacks one is then refused at once and by name, not in the middle of a
training step. Names that only save time are optional.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

_Function = TypeVar("_Function", bound=Callable[..., Any])

_missing: list[str] = []


def _optional(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _needed(name: str) -> Any:
    if (found := _optional(name)) is None:
        _missing.append(name.replace(":", "."))
    return found


def _need_attributes(owner: object, label: str, names: Iterable[str]) -> None:
    _missing.extend(f"{label}.{name}" for name in names if not hasattr(owner, name))


# Tensor subclasses
make_subclass = _needed("torch:Tensor._make_subclass")
make_wrapper_subclass = _needed("torch:Tensor._make_wrapper_subclass")
no_torch_function = _needed("torch._C:_disabled_torch_function_impl")
as_plain_tensors = _needed("torch._C:DisableTorchFunctionSubclass")
_is_fake = _needed("torch._subclasses.fake_tensor:is_fake")
can_take_data = _needed("torch:ops.aten._has_compatible_shallow_copy_type")
is_batched = _needed("torch._C:_functorch.is_legacy_batchedtensor")
tree_leaves = _needed("torch.utils._pytree:tree_leaves")
tree_map_only = _needed("torch.utils._pytree:tree_map_only")
register_pytree_node = _needed("torch.utils._pytree:register_pytree_node")
GetAttrKey = _needed("torch.utils._pytree:GetAttrKey")
_pytree_nodes = _needed("torch.utils._pytree:SUPPORTED_NODES")

# Autograd
version_counter = _needed("torch:Tensor._version")
use_count = _needed("torch:Tensor._use_count")
will_execute_node = _needed("torch._C:_will_engine_execute_node")
current_node = _needed("torch._C:_current_autograd_node")
backward_hooks = _needed("torch:Tensor._backward_hooks")
post_accumulate_hooks = _needed("torch:Tensor._post_accumulate_grad_hooks")
_engine = _needed("torch.autograd:Variable._execution_engine")
backward_pass_id = _needed("torch._C:_current_graph_task_id")
keeps_graph = _needed("torch._C:_autograd._get_current_graph_task_keep_graph")
_find_tensors = _needed("torch.nn.parallel.distributed:_find_tensors")
set_grad_enabled = _needed("torch._C:_set_grad_enabled")
below_autograd = _needed("torch._C:_AutoDispatchBelowAutograd")

# What records or transforms a call
dispatch_modes = _needed("torch._C:_len_torch_dispatch_stack")
_function_modes = _needed("torch._C:_len_torch_function_stack")
is_tracing = _needed("torch._C:_is_tracing")
is_in_functorch = _needed("torch._C:_are_functorch_transforms_active")
is_profiling = _needed("torch.autograd:_profiler_enabled")
# Unlike torch.compiler.disable, it does not import the compiler with this package.
disable_dynamo = _needed("torch:_disable_dynamo")
check = _needed("torch:_check")
foreach_zero = _needed("torch:_foreach_zero_")
check_and_unscale = _needed("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default")

# These are used as attributes, or overridden, where they are needed.
_need_attributes(
    Tensor,
    "torch.Tensor",
    ["_base", "_indices", "_values", "_version"],
)
_need_attributes(
    torch.nn.Module(),
    "torch.nn.Module",
    [
        *("_apply", "_forward_hooks", "_forward_pre_hooks", "_load_from_state_dict"),
        *(
            "_backward_hooks",
            "_backward_pre_hooks",
            "_modules",
            "_parameters",
            "_save_to_state_dict",
        ),
    ],
)
_need_attributes(torch.ops.aten.add.Tensor, "an operator", ["_overloadname", "_schema"])
_need_attributes(torch.autograd, "torch.autograd", ["_engine_run_backward"])
_need_attributes(torch._C._FunctionBase, "an autograd node", ["_sequence_nr", "_set_sequence_nr"])
_need_attributes(forward_ad, "torch.autograd.forward_ad", ["_current_level"])
_need_attributes(DistributedDataParallel, "DistributedDataParallel", ["_active_ddp_module"])

if _missing:
    raise ImportError(
        f"cuembed.torch cannot run on PyTorch {torch.__version__}, which lacks "
        f"{', '.join(_missing)}. It needs PyTorch 2.11 or newer; if this one is newer, upgrade "
        "cuembed. The calls of cuembed itself still take tensors."
    )

_storage_users = _optional("torch._C:_storage_Use_Count")
_step_hooks = [
    _optional(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")
]
_step_wrapper_code = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_frames = _optional("torch._C:_dynamo.eval_frame")
is_capturing = (
    _optional("torch._C:_cuda_isCurrentStreamCapturing") or torch.cuda.is_current_stream_capturing
)
_has_exporting_flag = hasattr(torch.compiler, "_is_exporting_flag")
_foreach_types = _optional("torch.utils._foreach_utils:_foreach_supported_types")


def is_fake(tensor: Tensor) -> bool:
    """PyTorch's own test takes microseconds even for a plain tensor."""
    return type(tensor) is not Tensor and bool(_is_fake(tensor))


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode autograd."""
    return is_in_functorch() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a mode wants to see the calls that are made."""
    return bool(
        is_dynamo_compiling()
        or dispatch_modes()
        or _function_modes()
        or is_tracing()
        or is_in_functorch()
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` holds under `torch.compile` too."""
    if _has_exporting_flag:
        return bool(torch.compiler._is_exporting_flag)
    return bool(torch.compiler.is_exporting())


def compiles_cuda_graphs() -> bool:
    """Whether the running compilation is to record CUDA graphs, as in mode "reduce-overhead"."""
    options = getattr(sys.modules.get("torch._inductor.config"), "triton", None)
    return options is not None and bool(getattr(options, "cudagraphs", True))


def may_break_graph() -> bool:
    """Whether the running compilation lets its graph be cut, unlike `fullgraph=True` and export."""
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    running = getattr(getattr(tracer, "tls", None), "current_tx", None)
    refusals = ("one_graph", "export", "error_on_graph_break")
    return not any(getattr(running, name, True) for name in refusals) and not is_exporting()


# This is what torch.compiler.assume_constant_result does, without importing the compiler.
vars(may_break_graph)["_dynamo_marked_constant"] = True


def never_compiled(function: _Function) -> _Function:
    """`disable_dynamo` as a mark on the function itself. A wrapper would slow every eager call."""
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return disable_dynamo(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def wrap_backward_passes(wrapper: Callable[..., Any]) -> None:
    """Makes `torch.autograd.grad` and `backward` call `wrapper(run, ...)`, not `run(...)`."""
    wrapped = partial(wrapper, torch.autograd._engine_run_backward)
    # The compiler replaces the first name for a while, and then restores it from the second.
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = wrapped


def skip_idle_step_hooks(kind: Any) -> None:
    """Makes an optimizer class's `step` bypass PyTorch's wrapper while that has nothing to do.

    The wrapper runs the step's hooks, and marks it for the profiler even if none is running. That
    takes longer than the update of a few tables.
    """
    hooked = kind.step
    plain = getattr(hooked, "__wrapped__", None)
    is_wrappers = getattr(hooked, "__code__", None) is _step_wrapper_code
    if not is_wrappers or plain is None or _step_hooks[0] is None or _step_hooks[1] is None:
        return

    @wraps(hooked)
    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        is_watched = has_hooks or any(_step_hooks) or is_profiling()
        return (hooked if is_watched else plain)(self, *arguments, **options)

    kind.step = never_compiled(step)


def storage_users(storage: Any) -> int | None:
    """How many tensors and other objects hold it, or None if PyTorch does not tell."""
    return _storage_users(storage._cdata) if _storage_users and hasattr(storage, "_cdata") else None


def allow_foreach(kind: type) -> None:
    """Lets `clip_grad_norm_` hand over all gradients of this class in one call."""
    if isinstance(_foreach_types, list):
        _foreach_types.append(kind)


def replicated_by_running_ddp() -> list[Tensor]:
    """The parameters of the `DistributedDataParallel` whose forward pass is running, if any."""
    wrapper = DistributedDataParallel._active_ddp_module
    return [] if wrapper is None else wrapper._module_parameters


def ddp_parameters(wrapper: Any) -> list[Tensor]:
    """Those that the wrapper does not ignore."""
    return wrapper._module_parameters


def ddp_trains_others(wrapper: Any, tables: dict[str, Tensor]) -> bool:
    gone = set(tables.values())
    return any(p.requires_grad and p not in gone for p in wrapper._module_parameters)


def exclude_from_ddp(wrapper: Any, excluded: dict[str, Tensor]) -> bool:
    """Makes a wrapper under construction ignore these. Returns whether any other one trains."""
    if not hasattr(wrapper, "parameters_to_ignore") or not hasattr(wrapper, "_module_parameters"):
        return False
    wrapper.parameters_to_ignore.update(_ddp_names(excluded))
    gone = set(excluded.values())
    wrapper._module_parameters = [p for p in wrapper._module_parameters if p not in gone]
    return any(p.requires_grad for p in wrapper._module_parameters)


def _ddp_names(names: Iterable[str]) -> set[str]:
    """The reducer knows a parameter of the outermost module by a name that begins with a dot."""
    return {own for name in names for own in ([name] if "." in name else [name, f".{name}"])}


def rebuild_ddp(wrapper: Any, excluded: dict[str, Tensor], earlier: Iterable[str]) -> None:
    """Makes a finished wrapper ignore `excluded`, in place of the `earlier` names."""
    hooks = list(wrapper._comm_hooks)
    has_builtin_hook = not hooks and wrapper._get_ddp_logging_data().get("comm_hook")
    if has_builtin_hook or wrapper.mixed_precision is not None or wrapper._use_python_reducer:
        raise RuntimeError(
            "this DistributedDataParallel has options that are lost if it is rebuilt without the "
            "fused tables; make their optimizer before the wrapper, and keep it"
        )
    ignored = wrapper.parameters_to_ignore = wrapper.parameters_to_ignore - _ddp_names(earlier)
    named = wrapper.module.named_parameters()
    wrapper._module_parameters = [p for name, p in named if name not in ignored]
    wrapper.reducer._remove_autograd_hooks()
    # A reducer needs a parameter. With none left the old one stays, and is never called.
    if exclude_from_ddp(wrapper, excluded):
        wrapper.__setstate__({"process_group": wrapper.process_group})
        wrapper._comm_hooks, wrapper._static_graph_delay_allreduce_enqueued = [], False
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)


def fsdp_state_module() -> Any:
    """The module in which FSDP2 hooks outputs, if the program has imported it."""
    return sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")


def is_joined(wrapper: Any) -> bool:
    """Whether it may go on after another rank has run out of batches."""
    config = wrapper._join_config
    return bool(config.enable and not config.throw_on_early_termination)


def ddp_outputs(output: object) -> list[Tensor]:
    """The tensors in a model's output. The wrapper's own search also goes through dataclasses."""
    return [tensor for leaf in tree_leaves(output) for tensor in _find_tensors(leaf)]


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back at the end of the running backward pass."""
    _engine.queue_callback(callback)


def reorder_node(node: Any, like: Any, ahead: int) -> None:
    """Gives an autograd node the priority of another, raised by `ahead`."""
    node._set_sequence_nr(like._sequence_nr() + ahead)


def register_pytree_subclass(kind: type, base: type) -> None:
    """It is flattened as `base` is, and comes back as one of those."""
    own = _pytree_nodes[base]
    register_pytree_node(
        kind,
        own.flatten_fn,
        own.unflatten_fn,
        serialized_type_name=f"cuembed.torch.{kind.__name__}",
        flatten_with_keys_fn=own.flatten_with_keys_fn,
    )


def mesh_without_groups(kind: Any, device_type: str, ranks: list[int]) -> Any:
    return kind(device_type, ranks, _init_backend=False)


def running_qconfig_search() -> tuple[dict[Any, Any], str] | None:
    """The user's `qconfig_spec`, and the module's name, if PyTorch is applying one to a module.

    `quantize_dynamic` goes by a module's exact class, and passes it neither, so they are read from
    the frame of the caller's caller.
    """
    names = sys._getframe(2).f_locals
    return (names["qconfig_dict"], names.get("prefix", "")) if "qconfig_dict" in names else None
