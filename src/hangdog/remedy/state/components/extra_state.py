"""Saves and restores a module's extra state, without the wait for the GPU in Transformer Engine's own method.

Of what that library saves, only the scales and histories of delayed FP8 scaling do not follow from the script.
"""

from __future__ import annotations

from typing import Any

from ....probe.objects import is_a

_INIT = "init_fp8_meta_tensors"


def _is_transformer_engine(module: Any) -> bool:
    return is_a(module, "transformer_engine.pytorch.module.base", "TransformerEngineBaseModule")


def _scaling_tensors(module: Any) -> list[Any]:
    scalings = [module.fp8_meta.get(key) for key in ("scaling_fwd", "scaling_bwd")]
    held = [getattr(each, name, None) for each in scalings for name in ("scale", "scale_inv", "amax_history")]
    return [each for each in held if each is not None]


def capture(module: Any) -> Any:
    if not _is_transformer_engine(module):
        return module.get_extra_state()
    return getattr(vars(module).get(_INIT), "saved", None) or _scaling_tensors(module)


def restore(module: Any, state: Any) -> None:
    if not (_is_transformer_engine(module) and isinstance(state, list)):
        module.set_extra_state(state)
        return

    def copy_in() -> None:
        for tensor, saved in zip(_scaling_tensors(module), state):
            tensor.copy_(saved)

    def init(*args: Any, **kwargs: Any) -> None:
        delattr(module, _INIT)
        getattr(module, _INIT)(*args, **kwargs)
        copy_in()

    if _scaling_tensors(module) or not state:
        copy_in()
    else:  # The layer makes its tensors in its first forward pass.
        init.saved = state  # type: ignore[attr-defined]
        setattr(module, _INIT, init)
