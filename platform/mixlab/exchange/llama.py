"""Convert between mixlab's architecture and the configs and weight names of the Llama family.

transformers' RoPE pairs entry i with entry i + dim / 2, as mixlab's does, so no weight is permuted.
"""

import math
import re
from typing import Any

from mixlab.errors import InputError
from mixlab.model.architecture import Architecture
from mixlab.model.layouts.full import Full
from mixlab.model.layouts.layout import Layout
from mixlab.model.layouts.window import Window
from mixlab.model.rope import RopeScaling

Config = dict[str, Any]

# These are each model type's defaults for the keys that its config leaves out.
_MISTRAL = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
_TYPES: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_REFUSED = ("quantization_config", "rope_interleaved", "per_layer_config", "configuration_files")
_LAYER_TYPES = {"full_attention": False, "attention": False, "sliding_attention": True}
# An export writes these keys anew, or they no longer apply to it.
_NOT_EXPORTED = {
    *("rope_theta", "rope_scaling", "original_max_position_embeddings", "layer_types"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "attention_bias", "mlp_bias"),
    *("architectures", "auto_map", "dtype", "torch_dtype", "_name_or_path"),
    *("transformers_version", "transformers_weights"),
}
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
}
_MODEL_WEIGHTS = {
    "embedding": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "head": "lm_head.weight",
}
_BLOCK_MODULES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def hf_name(ours: str) -> str:
    """Return transformers' name for one of mixlab's weights."""
    if match := re.fullmatch(r"blocks\.(\d+)\.(\w+)\.(\w+)", ours):
        return f"model.layers.{match[1]}.{_BLOCK_MODULES[match[2]]}.{match[3]}"
    return _MODEL_WEIGHTS[ours]


def _refuse(what: str) -> InputError:
    return InputError(f"it has {what}, which mixlab's decoder lacks. Name another model.")


def architecture_of(given: Config) -> Architecture:
    """Return the architecture that a config.json describes, or refuse an unsupported one."""
    kind, classes = given.get("model_type"), given.get("architectures") or []
    if kind not in _TYPES or not all(name.endswith("ForCausalLM") for name in classes):
        raise InputError(
            f"its architecture is {', '.join(classes) or kind} (model_type {kind}). mixlab loads "
            "the language models of Llama, SmolLM2, Mistral, Qwen2 and Qwen3. Name one of those."
        )
    config = _TYPES[kind] | given
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _refuse(f"the activation {config['hidden_act']}")
    if not config.get("is_causal", True):
        raise _refuse("attention in both directions (`is_causal`)")
    for key in (*_REFUSED, *["mlp_bias"] * (kind == "llama")):
        if config.get(key):
            raise _refuse(f"`{key}`")
    sizes = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    biased = kind in ("llama", "qwen3") and bool(config.get("attention_bias"))
    head_size = config.get("head_dim")
    return Architecture(
        **sizes | {"context": min(sizes["context"], 2**20)},
        kv_heads=config.get("num_key_value_heads") or sizes["heads"],
        head_size=None if head_size == sizes["width"] // sizes["heads"] else head_size,
        attention=_layout(config),
        qk_norm=kind == "qwen3",
        qkv_bias=biased or kind == "qwen2",
        out_bias=biased,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope_base=float(rope.get("rope_theta") or config.get("rope_theta") or 10_000),
        rope_scaling=_scaling(rope, config),
        tie_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _layout(config: Config) -> Layout:
    kind, window = config["model_type"], config.get("sliding_window")
    if kind == "llama":
        return Full()
    is_qwen, names = kind.startswith("qwen"), config.get("layer_types") or ()
    if unknown := [name for name in names if name not in _LAYER_TYPES]:
        raise _refuse(f"layers of the type '{unknown[0]}' (`layer_types`)")
    first = config.get("max_window_layers", 28) if is_qwen else 0
    layers = range(config["num_hidden_layers"])
    slides = [_LAYER_TYPES[name] for name in names] or [layer >= first for layer in layers]
    if not window or not any(slides) or (is_qwen and not config.get("use_sliding_window")):
        return Full()
    if not all(slides):
        key = "layer_types" if names else "max_window_layers"
        raise _refuse(f"a window in only some layers (`{key}`) with RoPE in all")
    return Window(window=window)


def _scaling(rope: Config, config: Config) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if (config | rope).get("partial_rotary_factor") not in (None, 1):
        raise _refuse("RoPE on only part of each head")
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise _refuse(f"a RoPE for each type of layer, such as '{nested[0]}'")
    if kind == "default":
        return None
    if kind == "linear":
        return RopeScaling(kind=kind, factor=rope["factor"])
    key = "original_max_position_embeddings"
    original = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        return RopeScaling(kind=kind, factor=rope["factor"], original=original, low=low, high=high)
    if kind != "yarn" or rope.get("mscale_all_dim") or not rope.get("truncate", True):
        raise _refuse(f"this form of the RoPE scaling '{kind}'")
    return RopeScaling(
        kind=kind,
        factor=rope["factor"],
        original=original,
        low=rope.get("beta_slow") or 1,
        high=rope.get("beta_fast") or 32,
        gain=rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, rope["factor"])),
    )


def config_of(shape: Architecture, original: Config) -> Config | None:
    """Return a config.json that describes exactly this architecture, or None if no type can.

    A published model keeps its `original` type if possible, and the keys that still apply.
    """
    config: Config = {theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()} | {
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "rms_norm_eps": shape.norm_eps,
        "tie_word_embeddings": shape.tie_embeddings,
        "rope_parameters": {"rope_theta": shape.rope_base} | _rope_of(shape.rope_scaling),
    }
    window = shape.attention.window if isinstance(shape.attention, Window) else None
    sliding = {"sliding_window": window, "use_sliding_window": bool(window), "max_window_layers": 0}
    own: dict[str, Config] = {
        "llama": {"attention_bias": shape.out_bias},
        "mistral": {"sliding_window": window},
        "qwen2": sliding,
        "qwen3": sliding | {"attention_bias": shape.out_bias},
    }
    kept = {key: value for key, value in original.items() if key not in _NOT_EXPORTED}
    first = str(original.get("model_type")).replace("ministral", "mistral")
    kinds = sorted(own, key=lambda kind: kind != first)
    each = (kept | config | own[kind] | {"model_type": kind} for kind in kinds)
    trained = shape.model_copy(update={"init": "gpt2"})  # The first weights no longer matter.
    return next((candidate for candidate in each if architecture_of(candidate) == trained), None)


def _rope_of(scaling: RopeScaling | None) -> Config:
    if scaling is None:
        return {"rope_type": "default"}
    rope: Config = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "llama3":
        rope |= {"low_freq_factor": scaling.low, "high_freq_factor": scaling.high}
    if scaling.kind == "yarn":
        rope |= {"beta_slow": scaling.low, "beta_fast": scaling.high}
        rope |= {"attention_factor": scaling.gain}
    return rope | (
        {"original_max_position_embeddings": scaling.original} if scaling.original else {}
    )
