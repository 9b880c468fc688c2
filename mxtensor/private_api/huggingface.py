"""Private names of transformers, accelerate, peft and diffusers. This imports none of them."""

import copy
import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mxtensor.private_api.guards import require_mention, require_methods
from mxtensor.private_api.torch_nn import forward_hooks, is_intercepted

ACCELERATE_INNER_FORWARD = "_old_forward"
"""The attribute in which accelerate keeps the `forward` that its hook wraps."""

# The functions of accelerate that are wrapped, and a module that has each.
_ACCELERATE_HOMES = {
    "clean_state_dict_for_safetensors": "utils.other",
    "fsdp2_load_full_state_dict": "utils.fsdp_utils",
    "load_checkpoint_in_model": "utils.modeling",
    "load_model": "checkpointing",
    "load_state_dict": "utils.modeling",
    "offload_weight": "utils.offload",
    "set_module_tensor_to_device": "utils.modeling",
}


def is_offloaded(module: nn.Module) -> bool:
    """Return whether accelerate keeps a module's weights elsewhere between its calls."""
    hooks = sys.modules.get("accelerate.hooks")
    if hooks is not None:
        require_mention("_hf_hook", hooks.add_hook_to_module)
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def only_captures(module: nn.Module) -> bool:
    """Return whether a module has no hooks but those that collect `output_attentions` and its like.

    transformers leaves them on the model for good. They read the output, and return nothing.
    """
    for hook in forward_hooks(module).values():
        if getattr(hook, "__name__", None) != "output_capturing_hook":
            return False
    return not is_intercepted(module, counts_forward_hooks=False)


def with_eager_attention(config: Any) -> Any:
    """Return a shallow copy of a config, under which attention is plain matmuls and a softmax."""
    config = copy.copy(config)
    # Not the property's setter, which would also change the sub-configs that the copy shares.
    vars(config)["_attn_implementation_internal"] = "eager"
    return config


def offloaded_tensor(module: nn.Module, name: str) -> Tensor:
    """Return an offloaded module's parameter or buffer with its values, on the CPU."""
    from accelerate.utils import align_module_device

    with align_module_device(module, "cpu"):
        return getattr(module, name)


def wrap_accelerate_function(name: str, wrapper: Callable[..., Any]) -> None:
    """Route accelerate's calls of one of its functions to `wrapper(original, ...)`.

    Its modules import each other's functions by name, so every one of those names is bound again.
    It does nothing if accelerate is not installed.
    """
    try:
        home = importlib.import_module(f"accelerate.{_ACCELERATE_HOMES[name]}")
    except ImportError:
        return
    original = getattr(home, name, None)
    if original is None:
        # Packing must still work for those who don't use accelerate.
        warnings.warn(
            f"mxtensor wraps {home.__name__}.{name}, which no longer exists; to use accelerate on "
            "a packed model, upgrade mxtensor or install an earlier accelerate",
            stacklevel=1,
        )
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "accelerate" and vars(module).get(name) is original:
            setattr(module, name, wrapped)


_CheckpointHook = Callable[[Any, str], None]


def extend_trainer_checkpoints(save: _CheckpointHook, load: _CheckpointHook) -> None:
    """Have each rank's `Trainer` call `save(trainer, folder)` at a checkpoint, `load` at a resume.

    It does nothing if `Trainer` has not been imported, or has these hooks already.
    """
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer is not None:
        _extend_once(trainer, save, load)


@functools.cache
def _extend_once(trainer: type, save: _CheckpointHook, load: _CheckpointHook) -> None:
    hooks = {"_save_rng_state": save, "_load_rng_state": load}
    require_methods(trainer, list(hooks))
    for name, hook in hooks.items():
        setattr(trainer, name, _followed_by(getattr(trainer, name), hook))


def _followed_by(method: Callable[..., None], hook: _CheckpointHook) -> Callable[..., None]:
    @functools.wraps(method)
    def extended(trainer: Any, *args: Any, **kwargs: Any) -> None:
        method(trainer, *args, **kwargs)
        folder, *_ = *args, *kwargs.values()
        if folder is not None:
            hook(trainer, folder)

    return extended


def require_quantizer_methods() -> None:
    """Raise unless transformers' quantizers still have the methods that ours overrides."""
    from transformers.quantizers.base import HfQuantizer

    loading = ["_process_model_before_weight_loading", "_process_model_after_weight_loading"]
    require_methods(HfQuantizer, [*loading, "_dequantize"])


def wrap_choice_of_quantizer(wrapper: Callable[..., Any]) -> None:
    """Route `from_pretrained`'s choice of a quantizer to `wrapper(original, config, asked, ...)`.

    `config` is the call's own copy of the model's config, and `asked` its `quantization_config`.
    """
    modeling: Any = importlib.import_module("transformers.modeling_utils")
    original = modeling.get_hf_quantizer

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    modeling.get_hf_quantizer = wrapped


def unused_key_patterns(model: Any) -> list[str]:
    """Return regexes for the stored tensors that a transformers model is known not to need."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def has_peft_adapters(model: nn.Module) -> bool:
    """Return whether `add_adapter` or `load_adapter` has put PEFT adapters into a model."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(model, modeling.PreTrainedModel):
        return model._hf_peft_config_loaded
    # diffusers' models have the same flag, and a `PeftModel` passes on that of its base.
    return getattr(model, "_hf_peft_config_loaded", False)


def set_weight_conversions(model: Any, conversions: list[Any] | None) -> None:
    """Set the renamings and merges that transformers undoes when it saves a model.

    None stands for those of the model's family, and an empty list saves the tensors as they are.
    """
    from transformers.core_model_loading import revert_weight_conversion

    require_mention("_weight_conversions", revert_weight_conversion)
    model._weight_conversions = conversions


def mark_initialized(parameter: Any) -> None:
    """Keep transformers from giving a loaded parameter its random initial values."""
    from transformers.initialization import normal_

    require_mention("_is_hf_initialized", normal_)
    parameter._is_hf_initialized = True


def initialize_module(model: Any, module: nn.Module) -> None:
    """Give one module of a transformers model its initial parameters and buffers."""
    model._init_weights(module)


def assigned_loss_function(module: nn.Module) -> object:
    """Return what was assigned to a transformers model's `loss_function`, or None."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return None
    require_mention("_loss_function", modeling.PreTrainedModel.loss_function.fget)
    return getattr(module, "_loss_function", None)


def unassign_loss_function(model: nn.Module) -> None:
    """Let a transformers model's `loss_type` choose its `loss_function` again."""
    del model._loss_function


def float32_patterns(model: Any) -> list[str]:
    """Return globs for the names of the tensors that transformers loads in float32 regardless."""
    return list(model._get_dtype_plan(model.dtype))


def apply_expert_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Apply the gated activation of transformers' experts to their joint gate and up projection."""
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    """Normalize the experts' outputs, in the families whose `has_post_expert_norm` is set."""
    return experts._apply_post_expert_norm(rows, expert_of_row)


def wrap_peft_parameter_lora(wrapper: Callable[..., Any]) -> None:
    """Make peft call a module with `target_parameters` inside `wrapper(original, self, adapters)`.

    It does nothing if peft is not imported yet, is wrapped already, or is too old to give an
    update as its factors.
    """
    cls: Any = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if not hasattr(cls, "get_delta_factors"):
        return
    require_methods(cls, ["_activate_lora"])
    original = cls._activate_lora
    if hasattr(original, "_mx_is_wrapper"):
        return

    @functools.wraps(original)
    def activate(self: nn.Module, active_adapters: list[str]) -> Any:
        return wrapper(original, self, active_adapters)

    vars(activate)["_mx_is_wrapper"] = True
    cls._activate_lora = activate


def require_diffusers_quantizer_methods() -> None:
    """Raise unless diffusers' quantizers still have the hooks that ours overrides."""
    from diffusers.quantizers.base import DiffusersQuantizer

    hooks = "_process_model_before_weight_loading", "_process_model_after_weight_loading"
    recent = "maybe_update_loaded_keys", "maybe_update_state_dict", "get_state_dict_and_metadata"
    require_methods(DiffusersQuantizer, [*hooks, *recent])


def remove_from_diffusers_config(model: Any, key: str) -> None:
    """Take an entry out of a diffusers model's config, to which its public methods can only add."""
    config = model._internal_dict
    model._internal_dict = type(config)({k: v for k, v in config.items() if k != key})
