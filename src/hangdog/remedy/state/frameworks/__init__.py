"""Adapts the frameworks that own the training loop, or that wrap its objects, to `--resume`.

To add one, write a module with a `FRAMEWORK` (see `base.Framework`), and put it in the list below.
"""

from . import accelerate, base, deepspeed, fabric, lightning, transformers

FRAMEWORKS = [accelerate.FRAMEWORK, deepspeed.FRAMEWORK, fabric.FRAMEWORK, lightning.FRAMEWORK, transformers.FRAMEWORK]

base.known.extend(FRAMEWORKS)  # One framework can run on another, as the Trainer does on DeepSpeed.
