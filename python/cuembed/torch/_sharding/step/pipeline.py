"""The steps of a call, in the order in which every rank takes them."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _core
from ..._lookup.declared import Feature
from ..._lookup.gradients import wide_type
from ..._tables.wrapped import admitting
from ..peers import Headers, Peers, Phase
from ..placement import Table
from ..topology import Machines
from .assembly import Group
from .bags import BagsChannel, RelayedChannel
from .batch import Batch, Given, Reader, raise_deferred_errors, upload
from .channel import Channel, Sizes, Sorted
from .delivery import Delivery
from .entries import Entries, Router
from .nodes import Pass
from .outputs import PooledOutputs, UnpooledOutputs
from .prefetching import Prefetched, Routed
from .replicas import ReplicasChannel
from .routes import slots_by_channel
from .rows import RawRowsChannel, RowsChannel

_CHANNELS: dict[str, Callable[..., Channel]] = {
    "bags": BagsChannel,
    "relayed": RelayedChannel,
    "rows": RowsChannel,
    "replicated": ReplicasChannel,
}


class _Fact(IntEnum):
    """What a header tells all ranks."""

    SAMPLES = 0
    # The number of the call that has prefetched the batch, or 0.
    PREFETCH = 1
    # A digest of which tables will get a gradient, and of whether new ids are admitted.
    TRAINING = 2
    HAS_WEIGHTS = 3
    WEIGHTS_NEED_GRAD = 4
    HAS_WRITTEN_REPLICAS = 5


class _Agreed(NamedTuple):
    given: Given
    routed: Routed
    facts: Any
    # Each rank's digest of its replicas.
    digests: Any


class Pipeline:
    """It serves while the tables stay on their device and keep their type."""

    def __init__(
        self,
        tables: Sequence[Table],
        weights: Mapping[str, Tensor],
        features: Sequence[Feature],
        peers: Peers,
        machines: Machines,
        reader: Reader,
    ) -> None:
        self._peers, self._reader, self._by_name = peers, reader, weights
        self._tables = tuple(weights.values())
        self._dtype, numbers = self._tables[0].dtype, {name: n for n, name in enumerate(weights)}
        named = [(feature.name, numbers[feature.table]) for feature in features]
        alike: dict[object, list[Channel]] = {}
        by_channel = slots_by_channel(named, tables, self._dtype, machines, peers.rank)
        for key, slots in by_channel.items():
            is_raw = key.is_dynamic and key.way == "rows"
            kind = RawRowsChannel if is_raw else _CHANNELS[key.way]
            group = key.width, key.pooling, is_raw and key.pooling != "sum"
            alike.setdefault(group, []).append(kind(key, slots, self._tables, peers, machines))
        self._groups = [Group(own, self._dtype) for own in alike.values()]
        self.channels = [channel for group in self._groups for channel in group.channels]
        self._replicas = [own for own in self.channels if isinstance(own, ReplicasChannel)]
        self._dynamic = [own for own in self.channels if own.key.is_dynamic]
        plain = [own for own in self.channels if not own.key.is_dynamic]
        self._routers = [
            (Router([own.routes for own in each], peers), each)
            for each in (plain, self._dynamic)
            if each
        ]
        outputs = PooledOutputs if self._groups[0].is_pooled else UnpooledOutputs
        self._outputs = outputs(self._groups, [tables[n].width for _, n in named], peers.device)
        self._prefetched, self._prefetches = Prefetched(peers.device), 0
        self._delivery: Delivery | None = None
        self._training = 0
        self._zeros = upload([[0] * (2 * len(self.channels) + 1)] * peers.size, peers.device)
        self._admitting: list[tuple[int, ...] | None] = []

    def close(self) -> None:
        if self._delivery is not None:
            self._delivery.withdraw()

    def check_indices(self, given: Given) -> None:
        batch = self._reader.read(given, self._peers.device)
        for router, _ in self._routers:
            router.entries(batch)

    def prefetch(self, unpack: Callable[[], Given]) -> None:
        given, self._prefetches = None, self._prefetches + 1
        with suppress(Exception):
            given = unpack()

        def route() -> Routed | None:
            # A batch that is bad on any rank is not sent. Its forward pass will raise for it.
            own, samples = None, -1
            with suppress(Exception):
                own = self._sort(given) if given else None
                samples = own[0].size if own else -1
            counts = self._counts(own and own[1], None)
            headers = self._peers.begin(
                Phase.PREFETCH, self._peers.batches, None, [samples], counts
            )
            return self._send(*own, headers) if own and headers.facts.min() >= 0 else None

        routed, event = self._prefetched.run(route, [given.indices, given.offsets] if given else [])
        if given and routed:
            self._prefetched.add(self._prefetches, given, routed, event)

    def forward(
        self, unpack: Callable[[], Given], admits: bool
    ) -> tuple[Batch, Callable[[], tuple[Tensor, ...]]]:
        """The batch on the device, and a function that waits for its results."""
        # If the ranks have not all come with the same prefetched batch, each sends its own now.
        agreed = self._agree(unpack, admits, True) or self._agree(unpack, admits, False)
        assert agreed is not None
        given, (batch, sent), facts, digests = agreed
        self._peers.batches += 1
        for channel, indices in zip(self._dynamic, self._admitting, strict=True):
            channel.admitting = indices if admits else None
        written = facts[:, _Fact.HAS_WRITTEN_REPLICAS]
        are_equal = (digests == digests[0]).all() and (written == written[0]).all()
        for own in self._replicas:
            own.make_equal(None if are_equal else int(written.argmax()))
        weights: Sequence[Tensor | None] = [None] * len(sent)
        if facts[:, _Fact.HAS_WEIGHTS].any():
            every = self._weights(given, batch, facts[:, _Fact.WEIGHTS_NEED_GRAD].any())
            divides = any(group.divides is not None for group in self._groups)
            totals = batch.totals(every) if divides else None
            weights = [own.weights_of(sent[own].sorted, every, totals) for own in sent]
        delivery = self._delivery if torch.is_grad_enabled() else None
        own_pass = Pass(self._peers, self._groups, self._outputs, batch, sent, delivery)
        return batch, own_pass.start(weights)

    def _agree(
        self, unpack: Callable[[], Given], admits: bool, may_be_prefetched: bool
    ) -> _Agreed | None:
        peers, error, routed, own, digest = self._peers, None, None, None, None
        facts = [0] * len(_Fact)
        try:
            given = unpack()
            raise_deferred_errors(peers.device)
            number, routed = self._prefetched.take(given) if may_be_prefetched else (0, None)
            own = None if routed else self._sort(given)
            written, digest = self._digest()
            is_recording, weights = torch.is_grad_enabled(), given.weights
            samples, training = own[0].size if own else 0, self._find_training() * is_recording
            training = 2 * training + (admits and bool(self._dynamic))
            needs_grad = is_recording and weights is not None and weights.requires_grad
            facts = [samples, number, training, weights is not None, needs_grad, written]
        except Exception as caught:
            error = caught
        counts = self._counts(own and own[1], digest)
        headers = peers.begin(Phase.FORWARD, peers.batches + 1, error, facts, counts)
        differ = (headers.facts != headers.facts[0]).any(0)
        if differ[_Fact.TRAINING]:
            raise RuntimeError(
                f"{peers.name}: the ranks disagree on which tables need a gradient; grad mode and "
                "requires_grad must be the same on all, and with dynamic tables train() or eval()"
            )
        if differ[_Fact.PREFETCH]:
            return None
        routed = self._send(*own, headers) if own else routed
        assert routed is not None
        return _Agreed(given, routed, headers.facts, headers.received[:, -1])

    def _sort(self, given: Given) -> tuple[Batch, list[Sorted]]:
        batch = self._reader.read(given, self._peers.device)
        entries: dict[Channel, Entries] = {}
        for router, channels in self._routers:
            entries |= zip(channels, router.entries(batch), strict=True)
        return batch, [channel.sort(entries[channel], batch.size) for channel in self.channels]

    def _counts(self, own: Sequence[Sorted] | None, digest: Tensor | None) -> Tensor:
        """For each rank: two counts for each channel, and then the digest."""
        zeros = self._zeros
        last = zeros[:, -1:] if digest is None else digest.expand(len(zeros), 1)
        if own is None:
            return zeros if digest is None else torch.cat([zeros[:, :-1], last], 1)
        return torch.cat([*(each.counts for each in own), last], 1)

    def _send(self, batch: Batch, own: Sequence[Sorted], headers: Headers) -> Routed:
        told, heard = headers.sent.T.tolist(), headers.received.T.tolist()
        longest, sent = int(headers.facts[:, _Fact.SAMPLES].max()), {}
        for n, channel in enumerate(self.channels):
            sizes = Sizes(told[2 * n], heard[2 * n], heard[2 * n + 1], told[2 * n + 1], longest)
            sent[channel] = channel.send_ids(own[n], sizes)
        return Routed(batch, sent)

    def _digest(self) -> tuple[bool, Tensor | None]:
        if not self._replicas:
            return False, None
        written, digests = zip(*(own.digest() for own in self._replicas), strict=True)
        return any(written), sum(digests[1:], digests[0])

    def _find_training(self) -> int:
        """A digest of which tables are trained, which is never 0."""
        known = self._delivery
        if known is None or not _core.attributes_are(
            self._tables, Tensor.requires_grad, known.needed
        ):
            self.close()
            needed = tuple(table.requires_grad for table in self._tables)
            self._delivery = Delivery(self._by_name, needed, self.channels, self._peers)
            self._admitting = [admitting(own.tables) for own in self._dynamic]
            self._training = 1 + zlib.crc32(bytes(needed))
        return self._training

    def _weights(self, given: Given, batch: Batch, needs_grad: bool) -> Tensor:
        """If one rank sends weights, or wants their gradient back, all must join the exchange."""
        weights = torch.ones_like(batch.indices) if given.weights is None else given.weights
        weights = weights.to(batch.indices.device, wide_type(self._dtype)).contiguous()
        if needs_grad and not weights.requires_grad:
            return weights.clone().requires_grad_()
        return weights
