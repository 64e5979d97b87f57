"""What a description says about an operator, and what "the same as the reference" then means."""

import math

import torch
from contract import BOUNDS, F32, LAST_TOKENS, assert_within

import linattn
from descriptions.arguments import as_leaves, floating, for_reference, on_state, parts, without


def random_upstream(dtype):
    """Draws each result's gradient once, in values that `dtype` holds exactly."""
    drawn = {}

    def upstream(name, like):
        if name not in drawn:
            drawn[name] = torch.randn(like.shape).to(dtype)
        return drawn[name].to(like)

    return upstream


def ones_upstream(_, like):
    return torch.ones(like.shape).to(like)


def upstream_of_sum(_, like):
    """What `sum()` passes back: ones with strides of 0."""
    return like.new_ones(()).expand_as(like)


class Operator:
    """A description sets the first four attributes and writes `draw`.

    It overrides the other attributes, and the methods up to `comparable`, where they do not fit.
    """

    name: str  # in test ids, and in the shared tests' tables of sizes
    schemas: tuple[str, str, str]  # the names of the call, the call with a state and the step
    tokens: tuple[str, ...]  # the arguments with a value for each token
    lowered: tuple[str, ...]  # those that autocast lowers; the output has the first one's dtype

    family = None  # a name in the tables of sizes that several operators share
    marks = ()  # of all its cases in the shared tests
    time_axis = 1
    queries = ()  # the tokens that an ignored position still reads, for an output that is not 0
    copied = ()  # the parts of the state that hold unrounded copies of the inputs
    agreement = 1.0  # the share of the bounds by which the same tokens in other chunks may differ
    steps_like_a_call = False  # whether a step has the bits of a call on its one token
    library, reference = linattn, linattn.reference

    def draw(self, device, shape, dtype=F32, *, rows=None, **sizes):
        """Random arguments for shape B,T, with a state of B rows unless `rows` says otherwise."""
        raise NotImplementedError

    def call(self, inputs, library=None):
        """The output, and the final state or None. `library` defaults to the kernels."""
        if "state" in inputs:
            return getattr(library or self.library, self.schemas[1])(**inputs)
        return getattr(library or self.library, self.schemas[0])(**inputs), None

    def step(self, inputs):
        """The output for the tokens. It updates the state in place."""
        return getattr(self.library, self.schemas[2])(**inputs)

    def vary(self, random):
        """Sizes for `draw` in a random case."""
        return {}

    def schema_arguments(self, inputs):
        """The arguments under their names in the schemas."""
        state = parts(inputs.get("state")).items()
        return without(inputs, "state") | {name.removeprefix("state."): x for name, x in state}

    def state_dtype(self, inputs):
        return torch.promote_types(self.dtype(inputs), F32)

    def bound(self, name, result, dtype):
        """The relative error allowed in a result or gradient, for tokens of `dtype`."""
        return 0 if name in self.copied else max(BOUNDS[dtype], BOUNDS[result.dtype])

    def norm(self, name, norm_of, inputs, floor):
        """What an error is relative to. `norm_of` gives that of any exact result by name."""
        return max(floor, norm_of(name))

    def in_order(self, inputs):
        """The state that a step has left, in the form in which a call returns it."""
        return inputs["state"]

    def comparable(self, inputs):
        """A function that puts a state's part into the form to compare, the reference's first."""
        return lambda x: x

    # The rest follows from the description.

    def dtype(self, inputs):
        return inputs[self.lowered[0]].dtype

    def per_token(self, inputs):
        """The arguments that have a time axis, without the mask."""
        given = {name: inputs.get(name) for name in self.tokens}
        return {name: x for name, x in given.items() if x is not None and x.dim() > 1}

    def token_results(self, inputs):
        """The names of the results and gradients that have a time axis."""
        return ["out", *["d" + name for name in self.per_token(inputs)]]

    def on_tokens(self, change, inputs):
        return inputs | {name: change(x) for name, x in self.per_token(inputs).items()}

    def at(self, x, times):
        """Some positions of a tensor with a time axis."""
        return x[(slice(None),) * self.time_axis + (times,)]

    def where(self, x, mask):
        """The entries of a tensor with a time axis at which a [B, T] mask is True."""
        return x.movedim(self.time_axis, 1)[mask]

    def cut(self, inputs, times):
        """The call on some of its tokens."""
        own = self.on_tokens(lambda x: self.at(x, times), inputs)
        if (mask := inputs.get("key_padding_mask")) is not None:
            own["key_padding_mask"] = mask[:, times]
        return own

    def pick(self, inputs, sequences, rows=None):
        """The call on some sequences of its batch, with a copy of their rows of the state."""
        rows = rows or sequences
        names = [*self.per_token(inputs), "key_padding_mask"]
        own = inputs | {name: inputs[name][sequences] for name in names if name in inputs}
        return on_state(lambda x: torch.empty_like(x[: len(rows)]).copy_(x[rows]), own)

    def with_nans(self, inputs, mask, *, spare=()):
        """The call with NaN in its tokens wherever a [B, T] mask is True."""
        spoiled = {name: x.clone() for name, x in without(self.per_token(inputs), *spare).items()}
        for x in spoiled.values():
            x.movedim(self.time_axis, 1)[mask] = math.nan
        return inputs | spoiled

    def decode(self, inputs):
        """Feeds the tokens to `step` one at a time, and returns all outputs."""
        length = inputs[self.lowered[0]].size(self.time_axis)
        outs = [self.step(self.cut(inputs, slice(t, t + 1))) for t in range(length)]
        return torch.cat(outs, self.time_axis)

    def results(self, inputs, library=None):
        out, state = self.call(inputs, library)
        return {"out": out} | parts(state)

    def evaluate(self, inputs, upstream=ones_upstream, library=None, comparable=lambda x: x):
        """Every result by name, and the gradient of every floating argument as "d" + its name."""
        inputs = as_leaves(inputs)
        leaves, results = floating(inputs), self.results(inputs, library)
        seen = {name: x if name == "out" else comparable(x) for name, x in results.items()}
        given = {name: upstream(name, x) for name, x in seen.items() if x.is_floating_point()}
        # Without a sequence, a reference's results may depend on no argument.
        used = [name for name in given if seen[name].requires_grad]
        grads = torch.autograd.grad(
            [seen[name] for name in used],
            list(leaves.values()),
            [given[name] for name in used],
            materialize_grads=True,
        )
        results |= {"d" + name: grad for name, grad in zip(leaves, grads, strict=True)}
        return {name: x.detach() for name, x in results.items()}

    def random_loss(self, inputs):
        """Keywords with which `check`, and then `evaluate`, differentiate the same loss."""
        upstream = random_upstream(self.dtype(inputs))
        return {"upstream": upstream, "comparable": self.comparable(inputs)}

    def check(self, inputs, *, upstream=None, comparable=None, floor=0, norm=None):
        """Compares a call, gradients included, with the reference, and returns what it gave.

        `floor` is the least norm to measure against, for calls so small that a result may vanish
        by chance. `norm` takes the place of the method. The last tokens are also compared alone.
        """
        dtype, comparable = self.dtype(inputs), comparable or self.comparable(inputs)
        upstream, norm = upstream or random_upstream(dtype), norm or self.norm
        expected = self.evaluate(for_reference(inputs), upstream, self.reference, comparable)
        actual = self.evaluate(inputs, upstream, None, comparable)
        assert actual["out"].dtype == dtype
        for name, result in actual.items():
            x, exact, bound = result.cpu(), expected[name], self.bound(name, result, dtype)
            if name.startswith("state") and x.is_floating_point():
                assert x.dtype == self.state_dtype(inputs), name
                x, exact = comparable(x), comparable(exact)
            whole = expected | {name: exact.double()}
            assert_within(x, exact, bound, name, norm(name, norms(whole), inputs, floor))
            if name in self.token_results(inputs) and x.size(self.time_axis) > LAST_TOKENS:
                times = slice(-LAST_TOKENS, None)
                last = {key: self.at(expected[key], times) for key in self.token_results(inputs)}
                least = norm(name, norms(last), inputs, floor)
                assert_within(self.at(x, times), last[name], bound, f"the end of {name}", least)
        return actual

    def check_steps(self, inputs, floor=0):
        """Compares `decode`, which updates the state, with the reference, and returns its results.

        A step rounds nothing but its output, so the state is held to the bound of its own dtype.
        """
        comparable = self.comparable(inputs)
        expected = self.results(on_state(torch.clone, for_reference(inputs)), self.reference)
        out = self.decode(inputs)
        assert out.dtype == self.dtype(inputs)
        least = max(floor, expected["out"].norm())
        assert_within(out, expected["out"], BOUNDS[out.dtype], "out", least)
        for name, x in parts(inputs["state"]).items():
            exact = comparable(expected[name])
            assert_within(comparable(x), exact, 0 if name in self.copied else BOUNDS[x.dtype], name)
        return {"out": out} | parts(inputs["state"])

    def assert_agree(self, actual, expected, dtype):
        """For results by name of the same tokens in other chunks."""
        for name, x in actual.items():
            assert x.dtype == expected[name].dtype, name
            assert_within(x, expected[name], self.agreement * self.bound(name, x, dtype), name)


def norms(results):
    return lambda name: results[name].norm()


class NamedModel(Operator):
    """An operator of linattn.models that takes `initial_state` and `output_final_state`."""

    library = linattn.models

    @property
    def schemas(self):
        return self.name, f"{self.name}_with_state", f"{self.name}_step"

    def call(self, inputs, library=None):
        state = {"initial_state": inputs.get("state"), "output_final_state": "state" in inputs}
        return getattr(library or self.library, self.name)(**without(inputs, "state"), **state)

    def in_dtypes(self, drawn, device, dtype, *wide):
        """Moves the tensors. The tokens are in `dtype`, but for `wide`, and the rest in float32
        at least."""
        narrow, widened = set(self.tokens) - set(wide), torch.promote_types(dtype, F32)
        return {
            name: x.to(device, dtype if name in narrow else widened) for name, x in drawn.items()
        }


class MambaModel(NamedModel):
    """One that takes `initial_states` and `return_final_states`, as Mamba's functions do."""

    def call(self, inputs, library=None):
        state = {"initial_states": inputs.get("state"), "return_final_states": "state" in inputs}
        result = getattr(library or self.library, self.name)(**without(inputs, "state"), **state)
        return result if "state" in inputs else (result, None)
