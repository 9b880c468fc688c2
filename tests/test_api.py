"""The public surface, the reference built from its docstrings, and the examples in those.

`EXPECTTEST_ACCEPT=1` rewrites the snapshots below and `docs/reference/api.md`.
"""

import argparse
import dataclasses
import doctest
import inspect
import itertools
import os
from pathlib import Path

import expecttest
import pytest
import torch
import torch.distributed as dist

import mxtensor as mx
from mxtensor.quant_kernels.runtime.trace import Event, Trace
from mxtensor.tools.audit.report import Audit, GemmAudit
from mxtensor.tools.cli import main
from mxtensor.tools.explain import Explanation, LayerReport
from tests.docs.docstrings import to_markdown

REFERENCE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
INTRODUCTION = """\
# API reference

Every public function and class, with `mx` standing for `import mxtensor as mx`. The classes under
[Results](#results) are what those functions return: read their fields, but don't import or make them.

This page is built from the docstrings, by `EXPECTTEST_ACCEPT=1 pytest tests/test_api.py`."""
NEED_A_PROCESS_GROUP = ("mx.distributed.", "mx.ops.All", "mx.ops.ReduceScatter")


def signature(function):
    """Without annotations, which print differently from one version to the next."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    text = str(inspect.Signature(bare)).replace(repr(mx.Cast()), "Cast()")
    return text.replace(repr(mx.distributed.FusedConfig()), "FusedConfig()")


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mxtensor")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in dir(base)}
    for name in sorted({name for base in ours for name in vars(base)} - (theirs - {"dequantize"})):
        member = inspect.getattr_static(cls, name)
        is_method = inspect.isfunction(member) or isinstance(member, (staticmethod, classmethod))
        if name[0] != "_" and (is_method or isinstance(member, property)) and member.__doc__:
            shown = name + (signature(getattr(cls, name)) if is_method else "")
            yield shown, inspect.cleandoc(member.__doc__)


def entries():
    """Each public name with its signature, its docstring and its members'."""
    for module in mx, mx.ops, mx.distributed, mx.optim, mx.backends, mx.hf:
        for name in sorted(module.__all__, key=str.lower):
            value, prefix = getattr(module, name), module.__name__.replace("mxtensor", "mx")
            if inspect.ismodule(value):
                continue
            is_class = inspect.isclass(value)
            is_made_by_us = is_class and issubclass(value, (torch.Tensor, mx.ops.Context))
            shown = "" if is_made_by_us else signature(value.__init__ if is_class else value)
            # These take the arguments of their base class in PyTorch.
            shown = shown.replace("(*args, **kwargs)", "")
            own = list(members(value)) if is_class and module is not mx.backends else []
            yield f"{prefix}.{name}{shown}", inspect.cleandoc(value.__doc__ or ""), own
    for result in Audit, GemmAudit, Explanation, LayerReport, Trace, Event:
        names = [field.name for field in dataclasses.fields(result)]
        fields = ", ".join(name for name in names if not name.startswith("_"))
        yield (
            f"{result.__name__}({fields})",
            inspect.cleandoc(result.__doc__),
            list(members(result)),
        )


def name_in(title):
    return title.partition("(")[0]


def chapter_of(entry):
    module = name_in(entry[0]).rpartition(".")[0]
    return f"`{module}`" if module else "Results"


def section(level, title, text):
    """The paragraphs that describe one name: its heading, its signature and its docstring."""
    assert text, f"{title} has no docstring"
    yield f"{'#' * level} `{name_in(title)}`"
    if title != name_in(title):
        yield f"`{title}`"
    yield to_markdown(text)


def reference():
    """The paragraphs of the whole page."""
    yield INTRODUCTION
    for chapter, grouped in itertools.groupby(entries(), chapter_of):
        listed = list(grouped)
        names = [name_in(title) for title, _, _ in listed]
        yield f"## {chapter}"
        yield ", ".join(f"[`{n.split('.')[-1]}`](#{n.replace('.', '').lower()})" for n in names)
        for title, text, own in listed:
            yield from section(3, title, text)
            for member, member_text in own:
                yield from section(4, f"{name_in(title).split('.')[-1]}.{member}", member_text)


def test_every_public_name_is_in_the_reference():
    built = "\n\n".join(reference()) + "\n"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        REFERENCE.write_text(built)
    assert REFERENCE.read_text() == built


def docstrings():
    """The docstring of each public name and member, by its name."""
    found = {}
    for title, text, own in entries():
        found[name_in(title)] = text
        found |= {f"{name_in(title)}.{name_in(member)}": doc for member, doc in own}
    return found


EXAMPLES = {name: text for name, text in docstrings().items() if ">>>" in text}


def test_every_public_function_and_class_has_an_example():
    public = [name_in(title) for title, _, _ in entries() if title.startswith("mx.")]
    assert [name for name in public if name not in EXAMPLES] == []


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_docstrings_example_runs(name, request, tmp_path, monkeypatch):
    """An example starts with no names, and must remove any backend or rule that it registers."""
    monkeypatch.chdir(tmp_path)
    if name.startswith(NEED_A_PROCESS_GROUP):
        request.getfixturevalue("one_rank")
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    assert result.attempted, "every line of the example is skipped"
    assert not result.failed, "".join(report)


def test_no_public_signature_changes_unnoticed():
    lines = [
        line for title, _, own in entries() for line in (title, *(f"  {shown}" for shown, _ in own))
    ]
    expecttest.assert_expected_inline(
        "\n".join(lines),
        """\
mx.attention(query, key, value=None, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=True, format='auto', layout='bhsd', kv_layout=None, q_lengths=None, kv_lengths=None, page_table=None, prescale_bias=None, alibi_slopes=None, softcap=None, sinks=None, return_lse=False)
mx.audit(model, step, recipes=None, *, filter_fn=None)
mx.Cast(*, format='mxfp8', scale_mode=None, block=None, rounding='nearest')
mx.convert_from_mx(model)
mx.convert_to_mx(model, recipe='mxfp8', filter_fn=None, skip=(), *, fuse=None, low_memory=False, fuse_loss=False)
mx.explain(model, *, tokens=None)
mx.Float8Tensor
  axis
  block_scales()
  dequantize(dtype=None)
  format
  qdata
  scale
mx.from_torchao(tensor)
mx.grouped_mm(x, w, offsets=None, recipe='mxfp8', *, counts=None, bias=None, combine=None)
mx.KVCache(batch, heads, max_tokens, head_dim, format='mxfp8', *, page_size=None, pages=None, device=None)
  append(key, value, lengths=None)
  dequantize(dtype=torch.float32)
  format
  lengths
  nbytes
  reorder(sources)
  truncate(lengths)
mx.linear_cross_entropy(hidden, weight, labels, *, bias=None, ignore_index=-100, reduction='mean', label_smoothing=0.0, softcap=None, recipe=None)
mx.load(model, folder, *, device='cpu')
mx.load_scaling_state(model, saved)
mx.MXTensor
  axis
  block_scales()
  dequantize(dtype=None)
  fold()
  format
  qdata
  scale
  tensor_scale
mx.quantize_weights(model, format, activations=None, *, scale_mode=None, filter_fn=None, skip=(), calibration=None, bits=None, device=None)
mx.Recipe(*, input=Cast(), weight=Cast(), grad=Cast(), high_precision=(), fold='auto', hadamard=False, amax_history=0, packing=None)
  from_dict(values)
  named(name)
  qat(format, activations=None, *, scale_mode=None)
  to_dict()
mx.reuse_weight_casts()
mx.Routing(experts, num_experts, weights=None)
  combine(y)
  counts
  dispatch(x)
mx.save(model, folder, *, max_shard_bytes=5000000000, engine=None)
mx.scaling_state(model)
mx.to_float8(x, dtype=torch.float8_e4m3fn, *, granularity='tensor', axis=-1, rounding='nearest')
mx.to_mx(x, format='mxfp8', *, axis=-1, scale_mode='rceil', swizzle=True, block=None, rounding='nearest')
mx.to_torchao(tensor)
mx.TorchAOConfig(*, recipe='mxfp8')
mx.trace()
mx.use_backend(name)
mx.ops.AddExtraInput
mx.ops.AllGather(group=None, *, dim=0, config=None, workspace=None)
mx.ops.AllReduce(group=None, *, in_backward=False, config=None, workspace=None)
mx.ops.Bias(features, *, device=None, dtype=None)
mx.ops.ClampedSwiGLU(*, limit=7.0, alpha=1.702, save_quantized=False)
mx.ops.ConstantScale(scale)
mx.ops.Context
  needs_grad(parameter)
mx.ops.Dropout(p=0.5)
mx.ops.FusibleOperation
  op_backward(ctx, grad)
  op_forward(ctx, x)
mx.ops.Fusion(*, name, length, run, backward=None)
mx.ops.GEGLU(approximate='none', *, save_quantized=False)
mx.ops.GELU(approximate='none', *, save_quantized=False)
mx.ops.LayerNorm
mx.ops.Linear(in_features, out_features, bias=True, device=None, dtype=None, *, recipe='mxfp8', recompute_input=False)
mx.ops.MakeExtraOutput
mx.ops.Quantize(cast='mxfp8')
mx.ops.ReduceScatter(group=None, *, dim=0, config=None, workspace=None)
mx.ops.register_backward_rule(rule)
mx.ops.register_forward_rule(rule)
mx.ops.ReGLU(*, save_quantized=False)
mx.ops.ReLU(*, save_quantized=False)
mx.ops.Reshape(shape)
mx.ops.RMSNorm
mx.ops.Sequential(*args)
  plan()
mx.ops.SiLU(*, save_quantized=False)
mx.ops.SwiGLU(*, save_quantized=False)
mx.ops.unregister_rule(rule)
mx.distributed.all_gather_matmul(a, b, *, gather_dim=0, bias=None, group=None, out=None, async_op=False, recipe='mxfp8', config=None, workspace=None)
mx.distributed.all_to_all(x, output_split_sizes, input_split_sizes, *, group=None, format='mxfp8')
mx.distributed.FusedColwiseParallel(*, input_layouts=None, output_layouts=None, use_local_output=True, config=None, workspace=None)
mx.distributed.FusedConfig(*, strategy='bulk', reduce_dtype=None)
mx.distributed.FusedRowwiseParallel(*, input_layouts=None, output_layouts=None, use_local_output=True, config=None, workspace=None)
mx.distributed.FusedWorkspace(group=None, config=None, *, device=None)
mx.distributed.matmul_all_gather(a, b, *, gather_dim=0, bias=None, group=None, out=None, async_op=False, recipe='mxfp8', config=None, workspace=None)
mx.distributed.matmul_all_reduce(a, b, *, bias=None, group=None, out=None, async_op=False, recipe='mxfp8', config=None, workspace=None)
mx.distributed.matmul_reduce_scatter(a, b, *, scatter_dim=0, bias=None, group=None, out=None, async_op=False, recipe='mxfp8', config=None, workspace=None)
mx.distributed.quantize_weight_gathers(model)
mx.optim.AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, *, maximize=False, foreach=None, fused=None, step_in_backward=False)
mx.backends.DeviceFacts(*, vendor, name, capability=(0, 0), cuda_version=(0, 0), multiprocessors=0, shared_memory=0)
mx.backends.register(name, refusal, run)
mx.backends.TensorSpec(*, format=None, block=None)
mx.backends.unregister(name)
mx.hf.capture_decoding(model)
mx.hf.MXCache(format='mxfp8', *, config=None, max_tokens=None)
  nbytes
mx.hf.MXConfig(format='mxfp8', activations=None, *, scale_mode=None, skip=())
Audit(gemms, skip, slower, left)
  plot(path, figure='error')
  to_json()
GemmAudit(layer, recipe, gemm, error, flushed, saturated, folding, speedup)
Explanation(layers, slower, decoding)
LayerReport(name, recipe, folded, backends, reason, fused)
  converted
Trace(events)
Event(op, backend, shapes, formats, role, reason)""",
    )


def test_no_command_flag_or_choice_changes_unnoticed():
    (commands,) = (a for a in main._parser()._actions if isinstance(a, argparse._SubParsersAction))
    lines = [
        " ".join([name, *(action.option_strings or [action.metavar]), *(action.choices or ())])
        for name, command in commands.choices.items()
        for action in command._actions[1:]
    ]
    expecttest.assert_expected_inline(
        "\n".join(lines),
        """\
demo --text
demo --recipe mxfp8 mxfp8_exact mxfp8_folded mxfp6 mxfp4 nvfp4 float8_tensorwise float8_rowwise float8_blockwise float8_delayed nvfp4_1x16 nvfp4_four_or_six
demo --steps
demo --device cpu cuda
info --device cpu cuda
selftest --import
selftest --device cpu cuda
audit MODEL
audit --text
audit --tokens
audit --recipe mxfp8 mxfp8_exact mxfp8_folded mxfp6 mxfp4 nvfp4 float8_tensorwise float8_rowwise float8_blockwise float8_delayed nvfp4_1x16 nvfp4_four_or_six
audit --plot
audit --json
audit --device cpu cuda
quantize MODEL
quantize --text
quantize --tokens
quantize OUT
quantize --format mxfp8 mxfp8_e5m2 mxfp6_e2m3 mxfp6_e3m2 mxfp4 mxint8 nvfp4 float8_tensorwise float8_rowwise float8_blockwise
quantize --activations mxfp8 mxfp4 nvfp4 float8
quantize --skip
quantize --calibrate
quantize --bits
quantize --engine vllm sglang
quantize --device cpu cuda
generate MODEL
generate PROMPT
generate --format mxfp8 mxfp8_e5m2 mxfp6_e2m3 mxfp6_e3m2 mxfp4 mxint8 nvfp4 float8_tensorwise float8_rowwise float8_blockwise
generate --tokens
generate --device cpu cuda""",
    )
