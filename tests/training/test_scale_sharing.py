"""Siblings are found from source, and checked against the tensors that layers really get."""

import copy
import itertools

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor.training.scale_sharing import batches_of
from tests.support.exported_models import build
from tests.support.language_models import TOKENS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        for number, name in enumerate("abcd"):
            self.add_module(name, nn.Linear(32, 32))
            getattr(self, name).weight.data *= 3**number


class Parallel(Block):
    @torch.no_grad()
    def forward(self, x):
        """A docstring
that starts further left."""  # fmt: skip
        x = self.a(x) * self.b(x)
        return self.c(x) + self.d(x.relu())


class Sequential(Block):
    def forward(self, x):
        x = self.a(x)
        x, _ = self.b(x), None
        x += self.c(x)
        return self.d(x)


class Crossing(Block):
    def forward(self, x, memory=None):
        source = x if memory is None else memory
        if memory is None:
            memory = x
        return self.d(self.a(x) + self.b(source) + self.c(memory))


class Helped(Block):
    def forward(self, x):
        return self.d(self.project(x))

    def project(self, x):
        return self.a(x.float()) + self.b(x.float()) + self.c(x.abs())


class Inherited(Parallel):
    def forward(self, x):
        return super().forward(x + 1)


def grouped(model):
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    batches = batches_of(model, dict.fromkeys(names, "nvfp4"))
    return ["".join(names[layer] for layer in batch) for batch in batches]


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Parallel, ["ab", "c", "d"]),
        (Sequential, ["a", "b", "c", "d"]),
        (Crossing, ["abc", "d"]),
        (Helped, ["ab", "c", "d"]),
        (Inherited, ["ab", "c", "d"]),
    ],
)
def test_siblings_are_the_layers_that_are_called_on_one_value(cls, expected):
    assert grouped(cls()) == expected
    assert grouped(mx.convert_to_mx(cls())) == expected


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.e, self.f = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, hidden):
        return self.f(self.e(hidden))


class Gated(Block):
    """As Kimi's linear attention is, whose forget gate vLLM joins with q, k and v."""

    def __init__(self):
        super().__init__()
        self.gate, self.left, self.right = Gate(), Gate(), Gate()

    def forward(self, x):
        y = self.c(self.a(x) * self.b(x) * self.gate(x))
        return self.d(self.left(y) + self.right(y))


def test_a_sibling_may_be_inside_a_child_but_whole_branches_are_not_siblings():
    assert [batch for batch in grouped(Gated()) if batch.endswith(".e")] == [
        "abgate.e",
        "left.e",
        "right.e",
    ]


def test_a_tied_weight_links_two_groups():
    model = nn.Sequential(Parallel(), Parallel())
    model[1].b.weight = model[0].a.weight
    assert grouped(model)[0] == "0.a0.b1.a1.b"


def test_a_class_without_source_goes_by_names():
    scope = {"nn": nn}
    exec("class Typed(nn.Module):\n def forward(self, x): return self.w1(x) * self.w3(x)", scope)
    model = scope["Typed"]()
    model.w1, model.w2, model.w3 = (nn.Linear(32, 32) for _ in range(3))
    assert grouped(model) == ["w1w3", "w2"]


@pytest.mark.parametrize("family", ["bert", "lfm2", "qwen3_5"])
def test_layers_share_a_tensor_scale_if_they_share_an_input(family):
    model, inputs = build(family), {}
    for number, weight in enumerate(model.parameters()):
        weight.data *= 1.07**number
    for layer in filter(lambda module: isinstance(module, nn.Linear), model.modules()):
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
    mx.quantize_weights(model, "nvfp4")
    assert not inputs
    model(TOKENS)
    packed = [layer for layer in inputs if isinstance(layer.weight, mx.MXTensor)]
    pairs = list(itertools.combinations(packed, 2))
    same_input = [inputs[one] is inputs[other] for one, other in pairs]
    same_scale = [bool(a.weight.tensor_scale == b.weight.tensor_scale) for a, b in pairs]
    assert any(same_input)
    assert same_scale == same_input


def test_training_for_nvfp4_shares_scales_as_packing_does():
    model, x = Parallel(), torch.randn(8, 32)
    packed = mx.quantize_weights(copy.deepcopy(model), "nvfp4")
    trained = mx.convert_to_mx(model, mx.Recipe.qat("nvfp4"))
    torch.testing.assert_close(trained.a(x), packed.a(x))
