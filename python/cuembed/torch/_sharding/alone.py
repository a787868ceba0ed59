"""World size 1, at which there is nothing to exchange, and a plain collection does the lookups."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..._ops.jagged import bag_ids
from .._collection import LocalCollection
from .._keyed import KeyedBags
from .._set_plan import DeclaredSet, PlannedSet
from .._tables.sets import describe_set
from .plan import ShardingPlan
from .step.batch import Given, raise_deferred_errors


class Alone:
    """A bad batch still raises in its own call, as it does at any other world size.

    A GPU finds the fault only as it runs, and waiting for the lookup would then leave it idle.
    So the batch is first looked up in tables of one number, and the host waits only for that.
    """

    def __init__(self, twin: LocalCollection, plan: ShardingPlan, device: torch.device) -> None:
        self.twin, self._device = twin, device
        self._probe: PlannedSet | None = None
        self._admits = any(table.is_dynamic for table in plan._tables.values())
        if device.type == "cuda" and not self._admits:
            names, keys, tables = map(list, zip(*plan._features, strict=True))
            zero, numbers = torch.zeros(1, device=device), {name: n for n, name in enumerate(plan)}
            stand_ins = [zero.float().expand(table.rows, 1) for table in plan._tables.values()]
            features, modes = (
                tuple(numbers[own] for own in tables),
                describe_set(["sum"] * len(keys), []),
            )
            declared = DeclaredSet(twin._name, stand_ins, features, keys, names, modes, False, True)
            self._probe, self._no_bags = PlannedSet(declared, ()), zero.long()

    def look_up(self, features: Any, given: Given, name_fault: Callable[[Given], None]) -> Any:
        device, indices = self._device, given.indices
        is_here = all(own is None or own.device == device for own in given[1:4])
        if not is_here or indices.is_floating_point():
            # torch.tensor([]) holds floats.
            indices = indices.long() if indices.is_floating_point() else indices
            features = KeyedBags(given.keys, indices, given.offsets, given.weights).to(device, True)
            given = given._replace(indices=features.values(), offsets=features.offsets())
        if self._admits:
            # A bad batch must admit no id, so here the lookup has to wait for the check.
            name_fault(given)
        try:
            if self._probe is None:
                return self.twin._eagerly(features)
            with torch.no_grad():
                self._probe.look_up(given.keys, (given.indices, given.offsets, None))
            checked = torch.cuda.current_stream(device).record_event()
            results = self.twin._eagerly(features)
            checked.synchronize()
            # Any call raises the error that its stream has met by now.
            bag_ids(self._no_bags, total=0)
            return results
        except (IndexError, ValueError):
            # The real lookup may report the same fault again.
            with suppress(IndexError, ValueError):
                raise_deferred_errors(device)
            name_fault(given)
            raise
