"""Drives our modules and PyTorch's side by side through all that a training loop does.

`--drawn-cases` says how long it runs, and `--drawn-seed` draws other runs.
"""

import copy
import io
import pickle
import tempfile

import hypothesis
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.pytorch.gradient_uses import EDITS, READS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct

pytestmark = pytest.mark.filterwarnings(
    "ignore:(torch.distributed is|Sparse invariant|Detected call)"
)

ROWS, WIDTH, BATCH, HOTNESS = 6, 3, 2, 2
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
# A large eps keeps the rounding errors of tiny gradients small.
RULES = {"SGD": {"momentum": 0.5}, "Adagrad": {"eps": 0.5}, "Adam": {"eps": 0.5}}

places = st.integers(0, 1)
batches = st.lists(st.integers(0, ROWS - 1), min_size=8, max_size=8)


class Model(nn.Module):
    def __init__(self, kind, device, order):
        super().__init__()
        tables = {name: torch.zeros(ROWS, WIDTH) for name in order}
        if "cached" in kind:
            tables = {name: cuembed.CachedTable(own, 2, device) for name, own in tables.items()}
        if "collected" in kind:
            self.tables = ct.EmbeddingBagCollection(tables, mode="sum")
        else:
            bag = nn.EmbeddingBag if kind == "pytorch" else ct.EmbeddingBag
            self.tables = nn.Module()
            self.tables.embedding_bags = nn.ModuleDict(
                {name: bag.from_pretrained(own, False, mode="sum") for name, own in tables.items()}
            )
        self.position = nn.Parameter(torch.zeros(BATCH, 2 * WIDTH))
        self.gate = nn.Parameter(torch.ones(2, BATCH, HOTNESS))
        self.to(device)

    def weights(self):
        return [self.tables.embedding_bags[name].weight for name in "ab"]

    def forward(self, rows, is_weighted):
        gates = self.gate if is_weighted else None
        if isinstance(self.tables, ct.EmbeddingBagCollection):
            offsets = torch.arange(2 * BATCH + 1, device=rows.device) * HOTNESS
            factors = None if gates is None else gates.view(-1)
            pooled = self.tables(ct.KeyedBags(["a", "b"], rows.view(-1), offsets, factors))
            parts = [pooled[name] for name in "ab"]
        else:
            bags = [self.tables.embedding_bags[name] for name in "ab"]
            parts = [
                bag(rows[i], None, gates if gates is None else gates[i])
                for i, bag in enumerate(bags)
            ]
        return (torch.cat(parts, 1) + self.position).sin().sum()


class OnNamedRows(torch.optim.Optimizer):
    """Gives PyTorch's optimizer of a rule only the rows that are named."""

    def __init__(self, tables, name, named):
        super().__init__(tables, {"lr": 0.1, **RULES[name]})
        kind = {"Adam": "SparseAdam"}.get(name, name)
        self.inner, self.named = getattr(torch.optim, kind)(tables, 0.1, **RULES[name]), named

    @torch.no_grad()
    def step(self):
        self.inner.param_groups[0] |= self.param_groups[0]
        tables = self.param_groups[0]["params"]
        grads, before = [table.grad for table in tables], []
        for table, named in zip(tables, self.named, strict=True):
            if table.grad is not None:
                rows = named.nonzero().T
                if isinstance(self.inner, torch.optim.SparseAdam):
                    table.grad = torch.sparse_coo_tensor(rows, table.grad[named], table.shape)
                buffer = self.inner.state[table].get("momentum_buffer")
                before.append((table, ~named, table.clone(), copy.deepcopy(buffer)))
        self.inner.step()
        for table, others, weights, buffer in before:
            table[others] = weights[others]
            if buffer is not None:
                self.inner.state[table]["momentum_buffer"][others] = buffer[others]
        for table, grad in zip(tables, grads, strict=True):
            table.grad = grad


class Trainer:
    def __init__(self, model, optimizer, device):
        self.model, self.optimizer = model, optimizer
        self.dense = torch.optim.SGD([model.position, model.gate], 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(device, 1024)


class Training(RuleBasedStateMachine):
    device = "cpu"

    @initialize(
        kind=st.sampled_from(["plain", "cached", "collected", "cached and collected"]),
        name=st.sampled_from(list(RULES)),
    )
    def begin(self, kind, name):
        self.kind, self.name = kind, name
        self.ours, model = self.build("ab"), Model("pytorch", self.device, "ab")
        start = {
            key: torch.arange(own.numel()).view(own.shape).cos()
            for key, own in model.state_dict().items()
        }
        for each in (self.ours.model, model):
            each.load_state_dict(start)
        self.named = [torch.zeros(ROWS, dtype=torch.bool, device=self.device) for _ in "ab"]
        self.theirs = Trainer(model, OnNamedRows(model.weights(), name, self.named), self.device)

    def build(self, order):
        model = Model(self.kind, self.device, order)
        optimizer = getattr(ct.optim, self.name)(
            model.tables.named_parameters(), 0.1, **RULES[self.name]
        )
        return Trainer(model, optimizer, self.device)

    def both(self):
        return self.ours, self.theirs

    def grads(self, place):
        return [each.model.weights()[place].grad for each in self.both()]

    def name_rows(self, rows):
        rows = torch.tensor(rows, device=self.device).view(2, BATCH, HOTNESS)
        for named, own, table in zip(self.named, rows, self.theirs.model.weights(), strict=True):
            named[own] |= table.requires_grad
        return rows

    @rule(rows=batches, is_weighted=st.booleans(), twice=st.booleans())
    def backward(self, rows, is_weighted, twice):
        rows = self.name_rows(rows)
        for each in self.both():
            sum(each.model(rows, is_weighted) for _ in range(1 + twice)).backward()

    @rule(rows=batches)
    def evaluate(self, rows):
        rows = torch.tensor(rows, device=self.device).view(2, BATCH, HOTNESS)
        with torch.inference_mode():
            assert_close(*(each.model(rows, True) for each in self.both()), **TOLERANCE)

    @rule()
    def step(self):
        for each in self.both():
            each.dense.step()
            each.optimizer.step()

    @rule(set_to_none=st.booleans(), by_model=st.booleans())
    def zero_grad(self, set_to_none=True, by_model=True):
        for each in self.both():
            for target in [each.model] if by_model else [each.optimizer, each.dense]:
                target.zero_grad(set_to_none)
        for named in self.named:
            named.fill_(False)

    @rule(
        limit=st.sampled_from([0.5, 100]),
        order=st.sampled_from([1, 2, float("inf")]),
        way=st.integers(0, 3),
    )
    def clip(self, limit, order, way):
        if way == 3:
            if self.theirs.model.position.grad is not None:
                for each in self.both():
                    nn.utils.clip_grad_value_(each.model.parameters(), limit)
            return
        clip = ct.clip_grad_norm_ if way == 2 else nn.utils.clip_grad_norm_
        found = clip(self.ours.model.parameters(), limit, order, foreach=[None, False, None][way])
        expected = nn.utils.clip_grad_norm_(self.theirs.model.parameters(), limit, order)
        assert_close(found, expected, **TOLERANCE)

    @precondition(lambda self: any(own.requires_grad for own in self.theirs.model.weights()))
    @rule(rows=batches, is_weighted=st.booleans(), overflows=st.booleans(), clips=st.booleans())
    def scaled_step(self, rows, is_weighted, overflows, clips):
        self.zero_grad()
        rows = self.name_rows(rows)
        for each in self.both():
            loss = each.model(rows, is_weighted) * (float("inf") if overflows else 1)
            each.scaler.scale(loss).backward()
            if clips:
                each.scaler.unscale_(each.optimizer)
                nn.utils.clip_grad_norm_(each.model.weights(), 0.5)
            each.scaler.step(each.dense)
            each.scaler.step(each.optimizer)
            each.scaler.update()
        assert self.ours.scaler.get_scale() == self.theirs.scaler.get_scale()
        if overflows:
            self.zero_grad()

    @rule(place=places, read=st.sampled_from(sorted(READS)))
    def read(self, place, read):
        grad = self.grads(place)[0]
        if grad is not None:
            assert_close(READS[read](grad), READS[read](grad.to_dense().clone()), **TOLERANCE)

    # The two that are left out compare numbers, and would tell rounding errors apart.
    @rule(place=places, edit=st.sampled_from(sorted(EDITS.keys() - {"sign", "mask"})))
    def edit(self, place, edit):
        ours, theirs = self.grads(place)
        if theirs is not None:
            for grad in (ours, theirs):
                EDITS[edit](grad)
            self.named[place] |= theirs.any(1)

    @rule(momentum=st.sampled_from([0, 0.5, 0.9]))
    def schedule(self, momentum):
        for each in self.both():
            each.scheduler.step()
            if self.name == "SGD":
                each.optimizer.param_groups[0]["momentum"] = momentum

    @rule(place=places, trains=st.booleans())
    def freeze(self, place, trains):
        for each in self.both():
            each.model.weights()[place].requires_grad_(trains)

    @rule(place=places, row=st.integers(0, ROWS - 1), by_state_dict=st.booleans())
    def write_a_row(self, place, row, by_state_dict):
        for each in self.both():
            key = f"tables.embedding_bags.{'ab'[place]}.weight"
            weight = each.model.weights()[place]
            (each.model.state_dict()[key] if by_state_dict else weight.data)[row] = 0.25

    @precondition(lambda self: "cached" not in self.kind)
    @rule()
    def move(self):
        self.ours.model.to("cpu", torch.float64).to(self.device, torch.float32)

    @rule(
        route=st.sampled_from(["torch.save", "dcp", "get_state_dict", "pickle", "deepcopy"]),
        order=st.sampled_from(["ab", "ba"]),
    )
    def resume(self, route, order):
        self.zero_grad()
        old, flags = self.ours, [own.requires_grad for own in self.ours.model.weights()]
        if route in ("pickle", "deepcopy"):
            if "cached" not in self.kind:
                self.ours = (
                    pickle.loads(pickle.dumps(old)) if route == "pickle" else copy.deepcopy(old)
                )
            return
        new = self.ours = self.build(order)
        pairs = [(each.model, each.optimizer) for each in (old, new)]
        if route == "torch.save":
            file = io.BytesIO()
            torch.save([each.state_dict() for each in pairs[0]], file)
            for each, state in zip(pairs[1], torch.load(io.BytesIO(file.getvalue())), strict=True):
                each.load_state_dict(state)
        else:
            # That route takes only the state that a new optimizer has.
            group = old.optimizer.param_groups[0]
            by_name = route == "get_state_dict" and all(flags) and group.get("momentum") != 0
            saved, loaded = (
                dict(zip("mo", get_state_dict(*pair) if by_name else pair, strict=True))
                for pair in pairs
            )
            with tempfile.TemporaryDirectory() as folder:
                dcp.save(saved, checkpoint_id=folder)
                dcp.load(loaded, checkpoint_id=folder)
            if by_name:
                set_state_dict(
                    *pairs[1], model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
                )
        new.scaler = old.scaler
        for table, flag in zip(new.model.weights(), flags, strict=True):
            table.requires_grad_(flag)

    @invariant()
    def gradients_agree(self):
        for place in range(2):
            assert_close(*self.grads(place), **TOLERANCE)

    # A look at a cached table flushes it, which must not be what makes it right.
    @rule()
    def tables_agree(self):
        assert_close(
            *(each.model.state_dict() for each in self.both()), check_device=False, **TOLERANCE
        )

    def teardown(self):
        if hasattr(self, "theirs"):
            self.tables_agree()


@pytest.mark.drawn(4)
def test_training_side_by_side(pytorch, shard, request):
    number, cases = shard
    machine = type("Training", (Training,), {"device": pytorch.device})
    settings = hypothesis.settings(
        max_examples=cases,
        stateful_step_count=40,
        database=None,
        # Shrinking a failed run takes minutes.
        phases=[hypothesis.Phase.generate],
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seed = hypothesis.seed(f"{request.config.getoption('--drawn-seed')} {number}")
    run_state_machine_as_test(seed(machine), settings=settings)
