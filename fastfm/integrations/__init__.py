"""`fastfm.fuse`: the fused ops inside other libraries' models. Nothing here imports those libraries."""

from torch import nn

from fastfm.common.checks import describe
from fastfm.integrations import ccpm, deepctr, fuxictr, rechub, torchfm, torchrec  # noqa: F401
from fastfm.integrations.report import Entry, Report
from fastfm.integrations.rules import alteration, fused_class, is_fused, original_class, rules_for

__all__ = ["Entry", "Report", "fuse"]


def fuse(model: nn.Module) -> Report:
    """Put the fused ops into a torchfm, DeepCTR-Torch, FuxiCTR, torch-rechub or TorchRec model, in place.

    Parameters, buffers and `state_dict` keys stay as they are. A layer that is not fully recognised
    is left alone, and the report says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {describe(model)}")
    modules = list(model.named_modules())
    # Children first: a parent's rule may stand in for them, once they are recognised.
    outcomes = [_fuse_one(name, module) for name, module in reversed(modules)][::-1]
    covered = {id(child) for _, module in modules if is_fused(module) for child in module.children()}
    fused, left = [], []
    for (_, module), (done, undone) in zip(modules, outcomes, strict=True):
        fused += done
        if id(module) not in covered or any(rule.run for rule in rules_for(type(module))):
            left += undone
    return Report(tuple(fused), tuple(left))


def _fuse_one(name: str, module: nn.Module) -> tuple[list[Entry], list[Entry]]:
    cls = original_class(module)
    fused, left = [], []
    for rule in rules_for(cls):
        if not rule.concerns(module):
            continue
        reason = alteration(module, rule) or rule.obstacle(module)
        if reason is None:
            rule.prepare(module)
            fused.append(Entry(name, cls.__name__, rule.op))
        left += [Entry(name, cls.__name__, why) for why in ([reason] if reason else rule.remarks(module))]
    if fused and not is_fused(module):
        module.__class__ = fused_class(cls)
    return fused, left
