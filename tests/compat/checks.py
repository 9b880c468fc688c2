"""How a stored object is checked. A `writer` is the script that wrote one release's files."""

import functools

import pytest
import torch

from tests.compat.files import load
from tests.support.helpers import relative_error

# On another CPU, a difference in a sum's last bit can round an element the other way in the next
# cast. That moves a result by less than this, and losing a cast altogether moves it by more.
TOLERANCE = 1e-2


def is_layer_report(value):
    """Whether this is a row of `recipes_of`: a name, a recipe and whether it is fused."""
    match value:
        case (str(), str() | None, bool() | None):
            return True
    return False


def assert_matches(got, want, where):
    """Compare nested results: floating-point tensors within the tolerance, and the rest exactly."""
    if is_layer_report(want):
        # Fusing has become the default, and covers more. What was fused must still be.
        assert got[:2] == want[:2], where
        assert got[2] or not want[2], where
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_matches(got[key], want[key], f"{where}: {key}")
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), where
        for index, item in enumerate(want):
            assert_matches(got[index], item, f"{where}: {index}")
    elif isinstance(want, torch.Tensor) and want.is_floating_point():
        assert got.dtype == want.dtype, where
        assert relative_error(got, want) < TOLERANCE, where
    elif isinstance(want, torch.Tensor):
        assert torch.equal(got, want), where
    else:
        assert got == want, where


@functools.cache
def reason_to_skip(writer, stock):
    """Say why another library can't open or run a file that holds nothing of ours, if it can't."""
    if stock is None:
        return None
    try:
        for value in load(stock, writer.FOLDER).values():
            writer.STOCK_GROUPS[stock].use(value)
    except Exception as error:
        return f"the installed libraries can't use their own objects in {stock}.pt.gz: {error!r}"
    return None


def check_group(writer, name, results):
    """Open one file, use each of its objects, and compare with what they gave in their release."""
    group = writer.GROUPS[name]
    if reason := reason_to_skip(writer, group.stock):
        pytest.skip(reason)
    with group.context():
        got = {key: group.use(value) for key, value in load(name, writer.FOLDER).items()}
    assert_matches(got, results[name], name)


def check_schemas(writer):
    """An exported program names operators, and passes their arguments by name."""
    for line in (writer.FOLDER / "operator_schemas.txt").read_text().splitlines():
        stored = torch._C.parse_schema(line)
        operator = getattr(torch.ops.mxtensor, stored.name.removeprefix("mxtensor::"))
        assert operator.default._schema.is_backward_compatible_with(stored), line
