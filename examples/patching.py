"""How the examples put fused functions into a model that someone else wrote.

A layer gets a subclass, whose `forward` reads `self`. A closure over its weights would keep using those after a deep
copy. And a module that fuses its children's work must call them instead, once one has an adapter or a hook.
"""

from torch import nn

import tilemm as tm

linear = tm.fuse(nn.functional.linear)


class FusedLinear(nn.Linear):
    def forward(self, x):
        return linear(x, self.weight, self.bias)


def swap_classes(model, fused_classes):
    replacements = {kind.__base__: kind for kind in fused_classes}
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))


def are_bare(kind, *layers):
    """Whether calling them would do nothing but `kind.forward`."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return all(
        type(layer) is kind and "forward" not in vars(layer) and not any(getattr(layer, name) for name in hooks)
        for layer in layers
    )
