"""The rotary embeddings of q and k in one kernel, inside transformers' own attention code."""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.huggingface.blocks import formulas
from mxtensor.huggingface.blocks.deferred import (
    NORM,
    ROTATION,
    TRANSPOSED,
    Deferred,
    call_on_tensors,
    computed,
    is_pending,
)
from mxtensor.huggingface.blocks.rotation import NormOfHeads, rotate
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES
from mxtensor.quant_kernels.fused import reference

_STOCK_NAME = "apply_rotary_pos_emb"
_OUR_NAME = "_mx_apply_rotary_pos_emb"
_OPERATORS = formulas.ARITHMETIC | {"unsqueeze", "slice", "split", "cat"}


class _Verdict(NamedTuple):
    """How a function that computes the kernel's rotary embedding differs in the details.

    Attributes:
        is_partial: Whether it takes tables that are narrower than a head.
        keeps_dtype: Whether it gives the dtypes of q and k, even if the tables' is wider.
    """

    is_partial: bool
    keeps_dtype: bool


class _Rotary:
    """Takes the place of a modeling file's `apply_rotary_pos_emb`, whose globals are `names`."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.stock = names[_STOCK_NAME]
        self.verdict = _verify(self.stock)
        # Any of the globals that it uses, such as `rotate_half`, could be patched later.
        # The `kernels` package hides its code in a module, so then any function may be one.
        functions = [name for name, value in names.items() if isinstance(value, FunctionType)]
        used = getattr(getattr(self.stock, "__code__", None), "co_names", functions)
        self.checked = {name: names[name] for name in (_STOCK_NAME, *used) if name in names}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        verdict = self.verdict
        is_unchanged = self.checked.items() <= self.names.items()
        if verdict is None or kwargs or len(args) != 4 or not is_unchanged:
            return call_on_tensors(self.names[_STOCK_NAME], *args, **kwargs)
        q, k, cos, sin = args
        if isinstance(q, Deferred) and isinstance(k, Deferred):
            return self._after_norms(verdict, q, k, cos, sin)
        q, k = computed(q), computed(k)
        if type(q) is type(k) is Tensor and _kernel_takes(verdict, q, q.shape, k.shape, cos, sin):
            return rotate(q, k, cos, sin, (), keeps_dtype=verdict.keeps_dtype)
        return call_on_tensors(self.stock, *args)

    def _after_norms(self, verdict: _Verdict, q: Deferred, k: Deferred, cos: Any, sin: Any) -> Any:
        """Rotate in one node with the norms. It spares the host two nodes in each pass."""
        query, key = _pending_norm(q), _pending_norm(k)
        if query and key and _kernel_takes(verdict, query.x, query.shape, key.shape, cos, sin):
            norms = query.norm, key.norm
            return rotate(query.x, key.x, cos, sin, norms, keeps_dtype=verdict.keeps_dtype)
        # Run them apart. As a step, since that shows the probe where the norms' results go.
        rotation = q.then(ROTATION, lambda q, k: call_on_tensors(self.stock, q, k, cos, sin), k)
        return rotation.compute()


class _PendingNorm(NamedTuple):
    """A norm that has not run, its input, and the shape in which its result is to be rotated."""

    norm: NormOfHeads
    x: Tensor
    shape: tuple[int, ...]


def _pending_norm(heads: Deferred) -> _PendingNorm | None:
    is_transposed = is_pending(heads, TRANSPOSED)
    if is_transposed:
        (heads,) = heads.operands
    if not (is_pending(heads, NORM) and type(heads.function) is NormOfHeads):
        return None
    (x,) = heads.operands
    if not is_transposed:
        return _PendingNorm(heads.function, x, x.shape)
    batch, tokens, count, size = x.shape
    norm = NormOfHeads(heads.function.operation, heads.function.name, is_transposed=True)
    return _PendingNorm(norm, x, (batch, count, tokens, size))


def _kernel_takes(
    verdict: _Verdict,
    q: Tensor,
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    cos: Any,
    sin: Any,
) -> bool:
    """Whether the kernel rotates heads of these shapes, with the dtype and device of `q`."""
    if not type(cos) is type(sin) is Tensor or cos.requires_grad or sin.requires_grad:
        return False
    if (len(q_shape), len(k_shape), cos.ndim) != (4, 4, 3):
        return False
    batch, _, tokens, size = q_shape
    tables, positions, rotary_size = cos.shape
    heads_agree = k_shape == (batch, k_shape[1], tokens, size) and q.dtype in FLOAT_DTYPES
    tables_agree = sin.shape == cos.shape and sin.dtype == cos.dtype and cos.device == q.device
    covers_tokens = tables in (1, batch) and positions == tokens
    covers_head = rotary_size == size or (verdict.is_partial and 0 < rotary_size < size)
    return heads_agree and tables_agree and covers_tokens and covers_head and not rotary_size % 2


def _verify(stock: Callable[..., Any]) -> _Verdict | None:
    with formulas.laboratory():
        q, k = formulas.sample(2, 4, 5, 16), formulas.sample(2, 2, 5, 16)
        cos, sin = formulas.sample(2, 2, 5, 16)
        if not _is_the_kernels(stock, q, k, cos, sin):
            return None
        rotated, _ = stock(q.bfloat16(), k.bfloat16(), cos, sin)
        is_partial = _is_the_kernels(stock, q, k, cos[..., :6], sin[..., :6])
    return _Verdict(is_partial=is_partial, keeps_dtype=rotated.dtype == torch.bfloat16)


def _is_the_kernels(
    stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> bool:
    def own(q: Tensor, k: Tensor) -> Tensor:
        return torch.cat(stock(q, k, cos, sin), 1)

    def kernels(q: Tensor, k: Tensor) -> Tensor:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return torch.cat(reference.rotate_pair(q, k, cos, sin, transposed=False), 2).transpose(1, 2)

    try:
        with private_api.operators_run() as operators:
            own(q, k)
        return operators <= _OPERATORS and formulas.agree(own, kernels, [q, k])
    except Exception:  # It is someone else's code, on shapes that it may not be meant for.
        return False


@functools.cache
def with_fused_rotary(forward: Any) -> Callable[..., Any] | None:
    """A copy of an attention's `forward`, decorators and all, that calls our rotary embedding.

    It is None if the `forward` has no rotary embedding. The copy shares its file's globals, so it
    sees later patches. They gain one name, which the copy looks up in place of the stock one.
    """
    if not isinstance(forward, FunctionType):
        return None
    code, closure = forward.__code__, forward.__closure__
    if inner := getattr(forward, "__wrapped__", None):
        # A decorator's wrapper: point it at a copy of the function that it wraps.
        copy_of_inner = with_fused_rotary(inner)
        if copy_of_inner is None or closure is None:
            return None
        closure = tuple(CellType(copy_of_inner) if _holds(c, inner) else c for c in closure)
    else:
        uses = {op.opname for op in dis.get_instructions(code) if op.argval == _STOCK_NAME}
        if uses != {"LOAD_GLOBAL"} or _STOCK_NAME not in forward.__globals__:
            return None
        forward.__globals__[_OUR_NAME] = _Rotary(forward.__globals__)
        names = (_OUR_NAME if name == _STOCK_NAME else name for name in code.co_names)
        code = code.replace(co_names=tuple(names))
    copy = FunctionType(code, forward.__globals__, forward.__name__, forward.__defaults__, closure)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def always_rotates(forward: Callable[..., Any]) -> bool:
    """Whether an attention's `forward` reaches its rotary embedding without a branch.

    Some models skip the rotation in certain layers, which one probe would not show.
    """
    for instruction in dis.get_instructions(inspect.unwrap(forward)):
        if instruction.argval == _STOCK_NAME:
            return True
        if instruction.opcode in dis.hasjrel:
            return False
    return False


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False
