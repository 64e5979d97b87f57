"""Describes a step on a pool as a list of requests, and compares that step with the reference."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from contract import BOUNDS, F32, assert_within
from descriptions.arguments import floating, for_reference, on_state, parts, replace, without


class Request(NamedTuple):
    """One sequence of a step."""

    length: int
    slot: int
    read: int | None = None  # None is its slot
    snapshot: tuple[int, int] = (-1, -1)  # after how many tokens, and to which row
    accepted: int | None = None

    @property
    def source(self):
        return self.slot if self.read is None else self.read

    @property
    def count(self):
        """The tokens that it runs."""
        if self.slot < 0:
            return 0
        return self.length if self.accepted is None else self.accepted

    @property
    def writes(self):
        """The tokens before each state that it writes, by row."""
        if self.slot < 0:
            return {}
        at, row = self.snapshot
        return ({row: at} if min(at, row) >= 0 else {}) | {self.slot: self.count}


def keywords(requests, is_packed):
    """The step's keywords as lists, without those that no request uses."""
    lists = {"slots": [x.slot for x in requests]}
    if is_packed:
        lists["cu_seqlens"] = [0, *accumulate(x.length for x in requests)]
    if any(x.read is not None for x in requests):
        lists["read_slots"] = [x.source for x in requests]
    if any(x.snapshot != (-1, -1) for x in requests):
        lists["snapshot_at"] = [x.snapshot[0] for x in requests]
        lists["snapshot_slots"] = [x.snapshot[1] for x in requests]
    if any(x.accepted is not None for x in requests):
        lists["accepted"] = [x.accepted for x in requests]
    return lists


def as_tensors(lists, device):
    """Every other vector is int32, and the rest are int64 with gaps."""
    wide = {name: torch.tensor(x).to(device, torch.int64) for name, x in lists.items()}
    return {
        name: x.int() if n % 2 else x.repeat_interleave(2)[::2]
        for n, (name, x) in enumerate(wide.items())
    }


def with_pool(inputs, dtype=None, *, is_transposed=False):
    """The call on a copy of its state, in `dtype`, and with its last two dimensions swapped in
    memory. The mLSTM's m keeps its dtype."""
    sums = without(floating({"state": inputs["state"]}), "state.m")
    copy = replace(inputs, {name: x.to(dtype or x.dtype) for name, x in sums.items()})
    copy = on_state(torch.clone, copy)
    name, matrices = next(iter(parts(copy["state"]).items()))
    return replace(copy, {name: matrices.mT.contiguous().mT}) if is_transposed else copy


def rows_of(op, inputs, rows):
    """A copy of some rows of the state by name, as a call would return them."""
    return parts(op.in_order(on_state(lambda x: x[rows], inputs)))


def check_step(op, inputs, requests, *, is_packed=True, **options):
    """Serves the requests on the call's pool, and compares all outputs and rows with the reference.

    Whatever the step must not read holds NaN: the tokens that no request runs, the ignored ones,
    and the rows that it only writes. `options` are further keywords of the step.
    """
    first = inputs[op.lowered[0]]
    lists = keywords(requests, is_packed)
    begins = lists["cu_seqlens"][:-1] if is_packed else [0] * len(requests)
    places = [(0 if is_packed else n, begin) for n, begin in enumerate(begins)]
    is_unused = torch.ones(first.size(0), first.size(op.time_axis), dtype=torch.bool)
    for (b, begin), request in zip(places, requests, strict=True):
        is_unused[b, begin : begin + request.count] = False
    inputs = op.with_nans(inputs, is_unused.to(first.device))
    if "key_padding_mask" in inputs:
        inputs = op.with_nans(inputs, inputs["key_padding_mask"], spare=op.queries)
    written = set() if options.get("dry_run") else {row for x in requests for row in x.writes}
    for name, x in floating(inputs).items():
        if name.startswith("state"):
            x[sorted(written - {request.source for request in requests})] = math.nan
    exact = on_state(torch.clone, for_reference(inputs))

    out = op.step(inputs | as_tensors(lists, first.device) | options).cpu()

    after = on_state(torch.Tensor.cpu, inputs)
    for name, x in parts(after["state"]).items():
        others = sorted(set(range(len(x))) - written)
        assert torch.equal(x[others].double(), parts(exact["state"])[name][others].double()), name
    outs = {}
    for n, ((b, begin), request) in enumerate(zip(places, requests, strict=True)):
        if request.slot < 0:
            continue
        outs[n], states = _serve_alone(op, exact, request, b, begin)
        for row in written & states.keys():
            where = f"{request}, row {row}"
            _check_row(op, after, row, states[row], request.writes[row] == 0, where)
    assert out.dtype == op.dtype(inputs)
    if "accepted" in lists:
        assert out.size(op.time_axis) == 0
        return
    assert not op.where(out, is_unused).any()
    # A request of one token has so few outputs that they may all be small by chance.
    usual = torch.cat([x.flatten() for x in outs.values()]).square().mean().sqrt().nan_to_num()
    for n, expected in outs.items():
        b, begin = places[n]
        own = op.at(out[b : b + 1], slice(begin, begin + requests[n].length))
        norm = max(expected.norm(), usual * expected.numel() ** 0.5)
        assert_within(own, expected, BOUNDS[out.dtype], f"{requests[n]}, out", norm)


def _serve_alone(op, exact, request, b, begin):
    """The reference's output for one request, and the state for each row that it writes."""
    own = op.pick(exact, [b], rows=[max(request.source, 0)])
    state = op.in_order(own) if request.source >= 0 else None
    outs, states, done = [], {}, 0
    for row, count in request.writes.items():
        piece = op.cut(own, slice(begin + done, begin + count))
        out, state = op.call(piece | {"state": state}, op.reference)
        outs.append(out)
        states[row], done = parts(state), count
    return torch.cat(outs, op.time_axis), states


def _check_row(op, inputs, row, expected, is_copy, where):
    """A row in half precision may be off by what rounding to nearest costs, and no more."""
    for name, x in rows_of(op, inputs, [row]).items():
        exact, label = expected[name], f"{where}, {name}"
        if is_copy or name in op.copied:
            assert torch.equal(x, exact.to(x.dtype)), label
            continue
        comparable = op.comparable(inputs)
        wanted, actual = comparable(exact), comparable(x)
        bound = op.bound(name, x.to(torch.promote_types(x.dtype, F32)), op.dtype(inputs))
        if x.dtype.itemsize == 2 and actual is not x:  # rescaled, so rounded in another form
            bound += BOUNDS[x.dtype]
        elif x.dtype.itemsize == 2 and exact.any():
            bound = 2 * bound + ((exact.to(x.dtype) - exact).norm() / exact.norm()).item()
        assert_within(actual, wanted, bound, label)
