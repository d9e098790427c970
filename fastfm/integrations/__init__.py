"""`fastfm.fuse`: the fused ops inside other libraries' models. Nothing here imports those libraries."""

from torch import nn

from fastfm.common.checks import check_choice, describe
from fastfm.common.torch_internals import children_of
from fastfm.integrations import (  # noqa: F401 (each registers its rules)
    ccpm,
    deepctr,
    fuxictr,
    fuxictr_zoo,
    recbole,
    rechub,
    torchfm,
    torchrec,
)
from fastfm.integrations.report import Entry, Report
from fastfm.integrations.rules import Rule, alteration, fused_class, is_fused, original_class, rules_for
from fastfm.integrations.sparse import make_sparse

__all__ = ["Entry", "Report", "fuse"]


def fuse(model: nn.Module, *, sparse: bool = False) -> Report:
    """Put the fused ops into a library's model, in place.

    It knows torchfm, DeepCTR-Torch, FuxiCTR, RecBole, torch-rechub and TorchRec. The model takes and returns
    the same shapes as before, and its parameters, buffers and `state_dict` keys stay as they are. A layer
    that is not fully recognised is left alone.

    Args:
        model: a model of one of those libraries, or any module that holds their layers.
        sparse: also give the tables sparse gradients, for an optimizer from `fastfm.optim`. A table that the
            library's regulariser reads whole stays dense, with a warning.

    Returns:
        A report to print. Its `fused` and `left` are tuples of `(name, layer, detail)`: a module's name, its
        class, and the op that now runs or the reason why it was left.

    Example:
        >>> from torchfm.layer import InnerProductNetwork
        >>> model = torch.nn.Sequential(InnerProductNetwork())
        >>> fastfm.fuse(model)
        fused  0: InnerProductNetwork  pairwise_dot
        >>> model(torch.tensor([[[1., 2.], [3., 4.], [5., 6.]]]))
        tensor([[11., 17., 39.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {describe(model)}")
    check_choice("sparse", sparse, (False, True))
    fused, left = make_sparse(model) if sparse else ([], [])
    modules = list(model.named_modules())
    # Children first: a parent's rule may stand in for them, once they are recognised.
    outcomes = [_fuse_one(module) for _, module in reversed(modules)][::-1]
    covered: set[nn.Module] = set()
    for (name, module), (rules, reasons) in zip(modules, outcomes, strict=True):
        layer = original_class(module).__name__
        fused += [Entry(name, layer, rule.op) for rule in rules]
        covered.update(children_of(module)[child] for rule in rules for child in rule.covers)
        if module not in covered:
            left += [Entry(name, layer, reason) for reason in reasons]
    return Report(tuple(fused), tuple(left))


def _fuse_one(module: nn.Module) -> tuple[list[Rule], list[str]]:
    """The rules that apply now, and the reasons for what is left."""
    cls = original_class(module)
    rules, reasons = [], []
    for rule in rules_for(cls):
        if not rule.concerns(module):
            continue
        reason = (rule.run and alteration(module, rule)) or rule.obstacle(module)
        if reason is None:
            rule.prepare(module)
            reason = rule.obstacle(module)  # preparing may have found one
        if reason is None:
            rules.append(rule)
        reasons += [reason] if reason else rule.remarks(module)
    if rules and not is_fused(module):
        module.__class__ = fused_class(cls)
    return rules, reasons
