"""What each private name of another library does, and that no other module uses one."""

import ast
import copy
import datetime
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import mxtensor as mx
from mxtensor import private_api
from mxtensor.private_api import guards

aten = torch.ops.aten
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def group():
    """A world of one rank, in this process."""
    timeout = datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def erase_from_source(monkeypatch):
    """Make the installed libraries look as if a release had renamed an attribute."""
    getsource = inspect.getsource

    def erase(name):
        monkeypatch.setattr(inspect, "getsource", lambda o: getsource(o).replace(name, "renamed"))
        guards.require_mention.cache_clear()

    return erase


# The package's place


def test_importing_mxtensor_imports_none_of_the_optional_libraries():
    optional = {"transformers", "accelerate", "diffusers", "peft", "torchao"}
    code = f"import sys, mxtensor; print(set(sys.modules) & {optional})"
    root = Path(mx.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"


_OVERRIDDEN = {"_apply", "_load_from_state_dict"}
_NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# Our own attributes in the pickles of earlier releases.
_PICKLED = {"_head_dim", "_pages", "_scheme"}
_CHECKPOINT_SUFFIXES = {
    "_blocks",
    "_global_scale",
    "_packed",
    "_scale",
    "_scales",
    "_by_row",
    "_scale_inv",
    "_scale_2",
    "_weight_scale",
    "_weight_scale_2",
}
# A class of ours may give these names to its own attributes, but on others they are PyTorch's.
_OF_TORCH_CLASSES = {*dir(nn.Module()), *dir(Tensor)} - _OVERRIDDEN


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_mx_")


def _defined_attributes(tree):
    """The classes in a file, and what they define in their bodies or on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store(), attr=name):
                yield name
            case ast.Call(args=[ast.Name(id="self"), ast.Constant(value=name), _]):
                yield name  # `object.__setattr__`, in a frozen dataclass
            case ast.ClassDef(name=name, body=body):
                yield name
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                            yield name
                        case ast.Assign(targets=[ast.Name(id=name)]):
                            yield name


def _foreign_private_names(tree, ours):
    """Each private name in a file that is not one of `ours`, with its line."""
    ours = ours | _NAMED_TUPLE | _OVERRIDDEN
    joined = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    in_f_strings = {part for node in joined for part in node.values}
    for node in ast.walk(tree):
        names = set()
        match node:
            case ast.Import(names=aliases):
                names = {part for alias in aliases for part in alias.name.split(".")}
            case ast.ImportFrom(module=module, names=aliases, level=0):
                if not module.startswith("mxtensor"):
                    names = {*module.split("."), *(alias.name for alias in aliases)}
            case ast.Attribute(value=value, attr=name):
                owner = ast.unparse(value)
                if owner in ("aten", "torch.ops.aten"):
                    continue
                is_torchs = owner.split(".")[0] == "torch" or name in _OF_TORCH_CLASSES
                names = {name} if is_torchs and owner != "self" else {name} - ours
            case ast.Constant(value=str(text)) if node not in in_f_strings:
                names = set(text.split(".")) - ours - _CHECKPOINT_SUFFIXES - _PICKLED
        yield from ((node.lineno, name) for name in sorted(names) if _is_private(name))


def test_no_other_module_uses_a_private_name_of_another_library():
    package = Path(mx.__file__).parent
    # `rglob` does not follow the links to the top-level folders.
    paths = [*package.glob("*.py"), *(p for sub in package.glob("*/") for p in sub.rglob("*.py"))]
    assert {"dispatch", "quant_kernels", "training"} < {
        p.relative_to(package).parts[0] for p in paths
    }
    trees = {p: ast.parse(p.read_text()) for p in paths if p.parent.name != "private_api"}
    ours = {name for tree in trees.values() for name in _defined_attributes(tree)}
    found = [
        f"{path.relative_to(package)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in _foreign_private_names(tree, ours)
    ]
    assert not found, "put these behind a function of private_api:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch._C.Graph()", ["_C"]),
        ("import torch.distributed._symmetric_memory as symmetric", ["_symmetric_memory"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from triton.runtime.jit import _normalize_ty", ["_normalize_ty"]),
        ("model._init_weights(module)", ["_init_weights"]),
        ("self._modules", ["_modules"]),
        ("getattr(model, '_orig_mod', model)", ["_orig_mod"]),
        ("importlib.import_module('torch._dynamo')", ["_dynamo"]),
        ("module._buffers", ["_buffers"]),
        ("self._buffers, other._codes, row._replace(), aten._to_copy, f'{name}_bias'", []),
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source, expected):
    found = _foreign_private_names(ast.parse(source), ours={"_buffers", "_codes"})
    assert [name for _, name in found] == expected


# Matmuls and launches


def _integers(*shape, device):
    return torch.randint(-2, 3, shape, device=device).float()


def test_scaled_mm_multiplies_by_its_scales_and_fills_out(device):
    a, b = _integers(16, 32, device=device), _integers(48, 32, device=device)
    scales = torch.tensor([2.0], device=device), torch.tensor([0.25], device=device)
    out = torch.empty(16, 48, device=device)
    options = {"bias": None, "out_dtype": torch.float32, "use_fast_accum": False, "out": out}
    private_api.scaled_mm(a.to(E4M3), b.to(E4M3).t(), *scales, **options)
    assert torch.equal(out, a @ b.t() / 2)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scaled_grouped_mm_takes_the_end_of_each_group(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    a, b = _integers(48, 32, device=device), _integers(2, 16, 32, device=device)
    scales = torch.full((48,), 2.0, device=device), torch.full((2, 16), 0.25, device=device)
    ends = torch.tensor([16, 48], dtype=torch.int32, device=device)
    options = {"offs": ends, "out_dtype": torch.bfloat16, "use_fast_accum": False}
    product = private_api.scaled_grouped_mm(a.to(E4M3), b.to(E4M3).mT, *scales, **options)
    expected = torch.cat([a[:16] @ b[0].t(), a[16:] @ b[1].t()]) / 2
    torch.testing.assert_close(product, expected.bfloat16(), rtol=0, atol=0)


def test_device_guard_makes_a_gpu_current_and_then_the_earlier_one(monkeypatch):
    current = [0]

    def exchange(index):
        current.append(index)
        return current[-2]

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    with private_api.device_guard(3):
        assert current[-1] == 3
    assert current[-1] == 0


@pytest.mark.gpu
def test_current_raw_stream_follows_the_current_stream():
    with torch.cuda.stream(side := torch.cuda.Stream(0)):
        assert private_api.current_raw_stream(0) == side.cuda_stream
    assert private_api.current_raw_stream(0) == torch.cuda.current_stream(0).cuda_stream


def test_what_every_step_calls_adds_no_python_frame():
    names = ["dispatch_mode_count", "is_profiling", "is_under_torch_func", "scaled_mm"]
    if torch.backends.cuda.is_built():
        names.append("current_raw_stream")
    assert [name for name in names if not inspect.isbuiltin(getattr(private_api, name))] == []


# The state of the dispatcher and of autograd


def test_disable_autocast_lasts_for_its_block(device):
    x = torch.ones(2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        with private_api.disable_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_disable_subclass_torch_function_skips_the_override():
    class Overriding(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "overridden"

    x = torch.ones(2).as_subclass(Overriding)
    with private_api.disable_subclass_torch_function():
        assert torch.sum(x).item() == 2
    assert torch.sum(x) == "overridden"


def test_disable_torch_function_skips_the_default_device():
    with torch.device("meta"):
        with private_api.disable_torch_function():
            assert torch.ones(2).is_cpu
        assert torch.ones(2).is_meta


def test_dispatch_below_autograd_records_nothing_in_grad_mode():
    x = torch.ones(2, requires_grad=True)
    with private_api.dispatch_below_autograd():
        assert torch.is_grad_enabled()
        assert (x * 2).grad_fn is None
    assert (x * 2).grad_fn is not None


def test_dispatch_mode_count_includes_fake_tensors():
    class Watching(TorchDispatchMode):
        pass

    assert private_api.dispatch_mode_count() == 0
    with Watching():
        assert private_api.dispatch_mode_count() == 1
    with torch._subclasses.FakeTensorMode():
        assert private_api.dispatch_mode_count() == 1


def test_frame_compiler_is_set_only_where_dynamo_compiles_new_frames():
    seen = []

    def look():
        seen.append(bool(private_api.frame_compiler()))

    skipped = torch.compiler.disable(look, recursive=False)
    disabled = torch.compiler.disable(look)

    @torch.compile(backend="eager")
    def run(x):
        skipped()
        disabled()
        return x + 1

    run(torch.ones(2))
    look()
    assert seen == [True, False, False]


def test_is_profiling_only_under_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private_api.is_profiling()
    assert not private_api.is_profiling()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_torch_func_is_seen_and_so_are_its_tensors(transform):
    plain, seen = torch.ones(2), []

    def look(x):
        is_wrapped = private_api.is_torch_func_tensor
        seen.append((private_api.is_under_torch_func(), is_wrapped(x), is_wrapped(plain)))
        return x.sum()

    transform(look)(plain)
    look(plain)
    assert seen == [(True, True, False), (False, False, False)]


def test_backward_is_seen_in_a_checkpoints_recomputation():
    from torch.utils.checkpoint import checkpoint

    seen = []

    def look(x):
        seen.append((private_api.is_in_backward(), private_api.current_autograd_node()))
        return x.sin()

    y = checkpoint(look, torch.ones((), requires_grad=True), use_reentrant=False)
    y.backward()
    assert seen == [(False, None), (True, y.grad_fn)]


def test_forward_mode_is_seen_inside_a_dual_level():
    with torch.autograd.forward_ad.dual_level():
        assert private_api.is_forward_mode_active()
    assert not private_api.is_forward_mode_active()


def test_direct_apply_makes_the_functions_node():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(private_api.direct_apply(Doubled)(x), x)[0] == 2


# Recording a call and repeating it


def test_the_current_dispatch_mode_is_seen_unless_it_is_suspended():
    seen = []

    class Watching(private_api.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Watching() as mode:
        assert private_api.current_dispatch_mode() is mode
        x.neg()
        with private_api.without_dispatch_modes():
            x.abs()
    assert seen == [aten.neg.default]
    assert all(isinstance(op, private_api.OpOverload) for op in (*seen, private_api.SCALED_MM_OP))


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch._C.DisableTorchFunction, torch._C.DisableTorchFunctionSubclass]
)
def test_is_torch_function_disabled_says_whether_calls_skip_a_mode(context):
    with torch.device("meta"), context():
        assert private_api.is_torch_function_disabled() == torch.empty(1).is_cpu


def test_triton_says_which_integers_it_specializes_on():
    pytest.importorskip("triton")
    from mxtensor.quant_kernels.fused.sums_kernel import sum_lines_kernel as kernel

    lines, columns = map(kernel.arg_names.index, ("lines", "columns"))
    assert not private_api.specializes_on(kernel, lines)
    assert private_api.specializes_on(kernel, columns)


def test_autocast_is_seen(device):
    with torch.autocast(device):
        assert private_api.is_any_autocast_enabled()
    assert not private_api.is_any_autocast_enabled()


def test_empty_strided_allocates_and_reinterpret_adds_to_the_offset(device):
    x = private_api.EMPTY_STRIDED[device]((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.int16, device)
    other = private_api.reinterpret_tensor(torch.arange(9, device=device)[2:], (2,), (3,), 1)
    assert other.tolist() == [3, 6]


@pytest.mark.gpu
def test_a_compiled_kernel_is_launched_again_by_its_launcher():
    assert private_api.current_device_index() == torch.cuda.current_device()
    for value in 1.0, 2.0:  # The second cast comes from a plan, which uses `launcher_of`.
        x = torch.full((4, 64), value, device="cuda")
        assert torch.equal(mx.to_mx(x).dequantize(), x)


# Tensors and their subclasses


class Doubled(Tensor):
    """A wrapper subclass that stands for twice its `half_values`."""

    def __new__(cls, inner):
        return private_api.make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="cpu")

    @private_api.exportable_constructor
    def __init__(self, inner):
        self.half_values = inner

    def __tensor_flatten__(self):
        return ["half_values"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Doubled(parts["half_values"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args = private_api.tree_map_only(cls, lambda tensor: tensor.half_values * 2, args)
        return func(*args, **(kwargs or {}))


def test_a_wrapper_subclass_has_metadata_and_dispatches():
    doubled = Doubled(torch.ones(2, 3, dtype=torch.bfloat16))
    assert (doubled.shape, doubled.stride(), doubled.dtype) == ((2, 3), (3, 1), torch.bfloat16)
    assert doubled.sum().item() == 12


def test_export_records_an_exportable_constructor():
    class Model(nn.Module):
        def forward(self, x):
            return Doubled(x) + 1

    program = torch.export.export(Model(), (torch.ones(3),), strict=False)
    assert torch.equal(program.module()(torch.arange(3.0)), torch.tensor([1.0, 3.0, 5.0]))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier releases may not ask for it")
def test_the_compile_cache_asks_a_subclass_for_its_hash():
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler

    class Hashed(Doubled):
        def _stable_hash_for_caching(self):
            return "our own hash"

    pickler = AOTAutogradCachePickler(torch.fx.symbolic_trace(nn.Identity()))
    assert b"our own hash" in pickler.dumps(Hashed(torch.ones(2)))


def test_trees_are_tuples_lists_and_dicts():
    tree = (1, ["a", 2], {"key": 3})
    assert private_api.tree_leaves(tree) == [1, "a", 2, 3]
    assert private_api.tree_map_only(int, str, tree) == ("1", ["a", "2"], {"key": "3"})


@pytest.mark.parametrize(
    ("op", "written"), [(aten.add_.Tensor, ["self"]), (aten.add.out, ["out"]), (aten.t.default, [])]
)
def test_schema_arguments_tell_what_an_op_writes(op, written):
    arguments = private_api.schema_arguments(op)
    assert [a.name for a in arguments if a.alias_info and a.alias_info.is_write] == written


def test_version_counts_writes_through_views_but_not_through_data():
    x = torch.zeros(4)
    before = private_api.version_of(x)
    x[:2].add_(1)
    x.data.add_(1)
    assert private_api.version_of(x) == before + 1


def test_without_a_torch_function_results_are_plain():
    class Marked(torch.Tensor):
        __torch_function__ = private_api.no_torch_function

    assert type(torch.ones(2).as_subclass(Marked) + 1) is torch.Tensor


def test_a_forbidden_data_pointer_raises_and_the_tensor_still_works():
    doubled = Doubled(torch.ones(2))
    private_api.forbid_data_pointer(doubled, "our own words")
    says = "our own words" if torch.backends.cuda.is_built() else "Cannot access data pointer"
    with pytest.raises(RuntimeError, match=says):
        doubled.data_ptr()
    assert doubled.sum().item() == 4


def test_a_quantized_tensor_splits_on_every_build_and_its_chunks_refuse_a_scatter(group):
    quantized = mx.to_mx(torch.randn(64, 64))
    chunks = quantized.chunk(2)
    assert torch.equal(torch.cat([chunk.dequantize() for chunk in chunks]), quantized.dequantize())
    with pytest.raises(RuntimeError, match="data pointer"):
        dist.scatter(torch.empty(32, 64), [chunks[0]])


def test_causal_mask_of_a_bias_keeps_its_alignment():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    ones, cpu = torch.ones(2, 4, dtype=torch.bool), torch.device("cpu")
    assert torch.equal(private_api.causal_mask_of(causal_upper_left(2, 4), cpu), ones.tril())
    assert torch.equal(private_api.causal_mask_of(causal_lower_right(2, 4), cpu), ones.tril(2))


# Modules


def test_wrapper_attributes_are_what_the_wrappers_add_to_names(group):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import FullyShardedDataParallel

    def fsdp1(module):
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"))

    wrappers = torch.compile(nn.Linear(2, 2)), checkpoint_wrapper(nn.ReLU()), fsdp1(nn.ReLU())
    added = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert tuple(added) == private_api.WRAPPER_ATTRIBUTES


@pytest.mark.parametrize(
    ("method", "use"),
    [("_apply", nn.Module.half), ("_load_from_state_dict", lambda m: m.load_state_dict({}))],
)
def test_a_parent_calls_the_methods_that_our_layers_override(method, use):
    calls = []
    child = type("Child", (nn.Module,), {method: lambda *args, **kwargs: calls.append(method)})()
    use(nn.Sequential(child))
    assert calls == [method]


def test_a_patched_forward_intercepts():
    module = nn.Identity()
    module.forward = print
    assert private_api.is_intercepted(module)


def test_without_compile_returns_the_module_inside():
    model = nn.Linear(2, 2)
    assert private_api.without_compile(torch.compile(model)) is model
    assert private_api.without_compile(model) is model


def test_own_parameters_leave_out_children_and_computed_weights():
    layer = nn.Linear(2, 2)
    assert private_api.own_parameters(layer)["weight"] is layer.weight
    assert list(private_api.own_parameters(nn.utils.parametrizations.weight_norm(layer))) == [
        "bias"
    ]


def test_children_include_repeats():
    relu = nn.ReLU()
    assert private_api.children_of(nn.Sequential(relu, relu)) == {"0": relu, "1": relu}


def test_deleting_a_forward_pre_hook_removes_it():
    def double(module, args):
        return args[0] * 2

    module = nn.Identity()
    module.register_forward_pre_hook(double)
    [(key, hook)] = private_api.forward_pre_hooks(module).items()
    assert (hook, module(1)) == (double, 2)
    del private_api.forward_pre_hooks(module)[key]
    assert module(1) == 1


# Found by name, so that a kind of hook that a release adds is tested too.
_CALL_HOOKS = [
    name
    for owner in (nn.Module, nn.modules.module)
    for name in dir(owner)
    if re.fullmatch(r"register_\w*(forward|backward)\w*_hook", name)
]


@pytest.mark.parametrize("register", _CALL_HOOKS)
def test_every_kind_of_hook_intercepts(register, monkeypatch):
    # PyTorch remembers for good which of the two kinds of global backward hook came first.
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module = nn.Identity()
    owner = module if hasattr(module, register) else nn.modules.module
    with getattr(owner, register)(print):
        assert private_api.is_intercepted(module)
    assert not private_api.is_intercepted(module)


def test_forward_hooks_are_listed_in_order_and_can_be_left_out():
    module = nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_hook(repr, prepend=True)
    assert list(private_api.forward_hooks(module).values()) == [repr, print]
    assert not private_api.is_intercepted(module, counts_forward_hooks=False)
    with module.register_forward_pre_hook(print):
        assert private_api.is_intercepted(module, counts_forward_hooks=False)


def test_the_operators_that_run_are_collected():
    x = torch.ones(2)
    with private_api.operators_run() as names:
        x.half().clamp(max=1).add_(1)
    x.sin()
    assert names == {"to_copy", "clamp", "add_"}


# Process groups, DTensor and symmetric memory


def _mesh():
    return dist.init_device_mesh("cpu", (1,))


def test_a_group_is_found_by_name_and_tells_its_own_timeout(group):
    other, cpu = dist.new_group(timeout=datetime.timedelta(seconds=5)), torch.device("cpu")
    for each, seconds in (group, 77), (other, 5):
        assert private_api.group_named(each.group_name) is each
        assert private_api.timeout_of(each, cpu).total_seconds() == seconds


def test_a_local_shard_misses_the_changes_that_its_dtensor_counts(group):
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded = distribute_tensor(torch.zeros(4), _mesh(), [Shard(0)])
    shard = private_api.local_shard(sharded)
    before = private_api.version_of(sharded)
    sharded.add_(1)
    assert private_api.version_of(sharded) > before
    assert private_api.local_shard(sharded) is shard
    assert torch.equal(shard, torch.ones(4))


def test_symmetric_memory_takes_the_arguments_that_we_pass():
    """Only a GPU can run it, which the tests of the fused collectives do."""
    import torch.distributed._symmetric_memory as symmetric

    assert private_api.symmetric_backend(torch.device("cpu")) is None
    inspect.signature(symmetric.empty).bind(64, dtype=torch.uint8, device="cuda")
    assert list(inspect.signature(symmetric.rendezvous).parameters)[:2] == ["tensor", "group"]
    for method, expected in {
        "get_buffer": ["rank", "sizes", "dtype"],
        "barrier": ["channel", "timeout_ms"],
        "put_signal": ["dst_rank", "channel", "timeout_ms"],
        "wait_signal": ["src_rank", "channel", "timeout_ms"],
    }.items():
        # pybind11 gives a signature only in the docstring.
        signature = getattr(symmetric._SymmetricMemory, method).__doc__
        assert re.findall(r", (\w+): ", signature)[: len(expected)] == expected


# FSDP2


def test_fsdp_marks_the_modules_inside_a_sharded_one(group):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2))
    fully_shard(model[0], mesh=_mesh())
    private_api.require_fsdp_mark()
    marked = [name for name, m in model.named_modules() if private_api.FSDP_MARK in vars(m)]
    assert marked == ["0", "0.0"]


def test_weight_casts_are_not_reused_if_fsdp_stops_marking(group, erase_from_source):
    erase_from_source("_is_fsdp_managed_module")
    with pytest.raises(RuntimeError, match="_is_fsdp_managed_module"), mx.reuse_weight_casts():
        pass


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fsdps_record_of_a_tied_parameter(group, dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    values = model[0].weight.detach().clone()
    fully_shard(model, mesh=_mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    [parameters] = private_api.fsdp_groups(model)
    [parameter] = parameters.fsdp_params
    assert private_api.fsdp_users(parameter) == [(model[0], "weight"), (model[1], "weight")]
    assert torch.equal(private_api.fsdp_shard(parameter), values)
    assert private_api.fsdp_full_shape(parameter) == (6, 4)
    assert parameter.sharded_size == parameter.padded_sharded_param_size == (6, 4)
    assert (parameter.mesh_info.shard_mesh_size, parameter.fsdp_placement.dim) == (1, 0)

    sharded = model[0].weight
    model.unshard(async_op=True)
    parameters.wait_for_unshard()
    assert type(model[0].weight) is nn.Parameter
    assert private_api.fsdp_gathered_dtype(parameter) == model[0].weight.dtype
    parameters.reshard()
    assert model[0].weight is sharded


def test_a_sharded_module_without_parameters_has_no_group(group):
    from torch.distributed.fsdp import fully_shard

    assert private_api.fsdp_groups(fully_shard(nn.ReLU(), mesh=_mesh())) == []


# transformers and accelerate


@pytest.fixture
def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, **counts))


def test_the_hooks_that_capture_outputs_are_told_from_others(mixtral):
    model = copy.deepcopy(mixtral)
    model(torch.zeros(1, 2, dtype=torch.long), output_hidden_states=True)
    attention = model.model.layers[0].self_attn
    assert private_api.is_intercepted(attention)
    assert private_api.only_captures(attention)
    for register in attention.register_forward_hook, attention.register_forward_pre_hook:
        with register(print):
            assert not private_api.only_captures(attention)


def test_a_copy_of_a_config_takes_eager_attention(mixtral):
    assert private_api.with_eager_attention(mixtral.config)._attn_implementation == "eager"
    assert mixtral.config._attn_implementation == "sdpa"


def test_accelerates_hook_calls_the_inner_forward():
    from accelerate.hooks import ModelHook, add_hook_to_module

    module = add_hook_to_module(nn.Identity(), ModelHook())
    setattr(module, private_api.ACCELERATE_INNER_FORWARD, lambda x: x + 1)
    assert module(1) == 2


def test_offloading_is_seen_and_other_hooks_are_not_taken_for_it(erase_from_source):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    assert not private_api.is_offloaded(nn.Linear(2, 2))
    for offload in False, True:
        layer = add_hook_to_module(nn.Linear(2, 2), AlignDevicesHook("cpu", offload=offload))
        assert private_api.is_offloaded(layer) == layer.weight.is_meta == offload
    erase_from_source("_hf_hook")
    with pytest.raises(RuntimeError, match=r"_hf_hook.*an earlier accelerate"):
        private_api.is_offloaded(layer)


def test_a_quantizer_method_that_transformers_drops_raises(monkeypatch):
    from transformers.quantizers.base import HfQuantizer

    private_api.require_quantizer_methods()
    monkeypatch.delattr(HfQuantizer, "_process_model_after_weight_loading")
    with pytest.raises(RuntimeError, match=r"after_weight_loading.*an earlier transformers"):
        private_api.require_quantizer_methods()


def test_from_pretrained_asks_the_wrapper_for_its_quantizer(mixtral, tmp_path, monkeypatch):
    from transformers import modeling_utils

    seen = []

    def wrapper(original, config, asked, *args, **kwargs):
        seen.append((config.model_type, config is mixtral.config, asked))
        return original(config, None, *args, **kwargs)

    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer)
    private_api.wrap_choice_of_quantizer(wrapper)
    mixtral.save_pretrained(tmp_path)
    type(mixtral).from_pretrained(tmp_path, config=mixtral.config, quantization_config="asked")
    assert seen == [("mixtral", False, "asked")]


def test_a_family_names_the_stored_tensors_that_it_does_not_need(mixtral):
    from tests.support.language_models import small

    assert private_api.unused_key_patterns(mixtral) == []
    (pattern,) = private_api.unused_key_patterns(small("deepseek_v3"))
    assert re.search(pattern, "model.layers.61.eh_proj.weight")


def test_adapters_are_seen_once_added(mixtral):
    from peft import LoraConfig

    assert not private_api.has_peft_adapters(nn.Linear(2, 2))
    assert not private_api.has_peft_adapters(mixtral)
    mixtral.add_adapter(LoraConfig(target_modules=["q_proj"]))
    assert private_api.has_peft_adapters(mixtral)


def test_weight_conversions_decide_the_saved_names(mixtral, tmp_path):
    from safetensors.torch import load_file

    def saved_names(conversions):
        private_api.set_weight_conversions(mixtral, conversions)
        mixtral.save_pretrained(tmp_path)
        return set(load_file(tmp_path / "model.safetensors"))

    assert saved_names([]) == set(mixtral.state_dict())
    assert "model.layers.0.block_sparse_moe.experts.1.w2.weight" in saved_names(None)


def test_initializing_spares_a_marked_parameter(mixtral):
    kept, fresh = nn.Linear(8, 8), nn.Linear(8, 8)
    for layer in kept, fresh:
        nn.init.ones_(layer.weight)
    private_api.mark_initialized(kept.weight)
    for layer in kept, fresh:
        private_api.initialize_module(mixtral, layer)
    assert kept.weight.eq(1).all()
    assert fresh.weight.abs().max() < 10 * mixtral.config.initializer_range


def test_initializing_computes_rotary_frequencies(mixtral):
    rotary = copy.deepcopy(mixtral.model.rotary_emb)
    rotary.inv_freq = torch.zeros_like(rotary.inv_freq)
    private_api.initialize_module(mixtral, rotary)
    assert torch.equal(rotary.inv_freq, mixtral.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("_is_hf_initialized", private_api.mark_initialized),
        ("_weight_conversions", lambda model: private_api.set_weight_conversions(model, [])),
    ],
)
def test_writing_a_mark_that_transformers_no_longer_reads_raises(name, write, erase_from_source):
    erase_from_source(name)
    with pytest.raises(RuntimeError, match=f"{name}.*an earlier transformers"):
        write(types.SimpleNamespace())


def test_a_static_address_is_marked_without_a_guard():
    tensor = torch.zeros(1)
    private_api.mark_static_address(tensor)
    assert tensor._dynamo_static_input_type == "unguarded"


def test_every_hook_of_a_module_is_listed():
    layer, hooks = torch.nn.Linear(1, 1), [lambda *_: None for _ in range(5)]
    layer.register_forward_pre_hook(hooks[0])
    layer.register_forward_hook(hooks[1])
    layer.register_full_backward_pre_hook(hooks[2])
    layer.register_full_backward_hook(hooks[3])
    with torch.nn.modules.module.register_module_forward_hook(hooks[4]):
        assert private_api.hooks_of(layer) == hooks


def test_an_assigned_loss_function_can_be_read_and_taken_back(mixtral):
    stock = mixtral.loss_function
    assert private_api.assigned_loss_function(mixtral) is None
    mixtral.loss_function = print
    assert private_api.assigned_loss_function(mixtral) is print
    private_api.unassign_loss_function(mixtral)
    assert mixtral.loss_function is stock


def test_float32_patterns_depend_on_the_models_dtype(mixtral):
    mixtral._keep_in_fp32_modules, mixtral._keep_in_fp32_modules_strict = ["norm"], ["gate"]
    assert private_api.float32_patterns(mixtral.bfloat16()) == ["gate"]
    assert sorted(private_api.float32_patterns(mixtral.half())) == ["gate", "norm"]


def test_the_expert_gate_takes_the_gate_first(mixtral):
    experts, gate, up = mixtral.model.layers[0].mlp.experts, torch.randn(3, 32), torch.randn(3, 32)
    gated = private_api.apply_expert_gate(experts, torch.cat([gate, up], 1))
    assert torch.equal(gated, F.silu(gate) * up)


def test_the_post_expert_norm_is_the_familys_own():
    modeling = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    sizes = {"num_local_experts": 2, "moe_hidden_size": 8, "moe_intermediate_size": 8}
    experts, rows = (
        modeling.MuseSparkExperts(modeling.MuseSparkTextConfig(**sizes)),
        torch.randn(3, 8),
    )
    normalized = private_api.apply_post_expert_norm(experts, rows, torch.tensor([0, 1, 1]))
    assert experts.has_post_expert_norm
    assert torch.equal(normalized, experts.post_expert_norm(rows))


def test_an_offloaded_tensor_is_fetched_and_the_module_stays_offloaded():
    from accelerate import cpu_offload

    model = nn.Sequential(nn.Linear(4, 4))
    want = model[0].weight.detach().clone()
    assert torch.equal(private_api.offloaded_tensor(cpu_offload(model)[0], "weight"), want)
    assert model[0].weight.is_meta


def test_wrapping_a_function_of_accelerate_binds_all_its_names_or_warns(monkeypatch):
    from accelerate import utils
    from accelerate.utils import modeling, offload

    holders, before = (utils, modeling, offload), offload.offload_weight
    for holder in holders:
        monkeypatch.setattr(holder, "offload_weight", before)
    private_api.wrap_accelerate_function("offload_weight", lambda original, *args: (original, args))
    assert [holder.offload_weight(7) for holder in holders] == [(before, (7,))] * 3
    monkeypatch.delattr(offload, "offload_weight")
    with pytest.warns(UserWarning, match="offload_weight, which no longer exists"):
        private_api.wrap_accelerate_function("offload_weight", print)


def test_writes_that_bump_no_version_are_watched():
    # In a process of its own, since `reuse_weight_casts` may already be watching in this one.
    code = """if True:
        import torch, torch.distributed as dist
        from mxtensor import private_api

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        seen, x = [], torch.zeros(2)
        libraries = private_api.watch_unversioned_writes(seen.extend)
        dist.all_gather([x], torch.ones(2), async_op=True).wait()
        x.grad = torch.ones(2)
        torch.optim.SGD([x], 3.0, fused=True).step()
        print([tensor is x for tensor in seen], x.tolist())
    """
    root = Path(mx.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert output.endswith("[True, True] [-2.0, -2.0]\n")


def test_a_reentrant_checkpoint_is_told_from_no_grad_and_inference_mode():
    seen = []

    def look(x):
        seen.append(private_api.is_in_function_forward())
        return x * 2

    x = torch.ones(1, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            look(x)
    torch.utils.checkpoint.checkpoint(look, x, use_reentrant=True).backward()
    assert seen == [False, False, True, False]


def test_a_trainer_that_lacks_the_methods_to_extend_is_refused(monkeypatch):
    module = types.SimpleNamespace(Trainer=type("Trainer", (), {}))
    monkeypatch.setitem(sys.modules, "transformers.trainer", module)
    with pytest.raises(RuntimeError, match=r"Trainer\._save_rng_state, which no longer exists"):
        private_api.extend_trainer_checkpoints(print, print)
