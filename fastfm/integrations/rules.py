"""Recognising another library's layer, and replacing one of its methods.

A fused module is the same object, moved to a generated subclass of its class. Unlike a function stored
on the instance, that survives `copy.copy` and `nn.DataParallel`. Rules read the module anew on each call,
so a hook or a table that arrives after fusing is honoured: where a rule declines, the original method runs.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from fastfm.common.torch_internals import is_intercepted, is_jit_tracing, is_transforming

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    owner: str  # the class that defines the method, as "package.module.Class"
    op: str  # for the report
    run: Callable[..., Any] | None  # takes the method's arguments; returns None to decline a call
    method: str = "forward"
    concerns: Callable[[Any], bool] = lambda module: True  # False leaves it out of the report too
    obstacle: Callable[[Any], str | None] = lambda module: None  # asked when fusing, and on each call
    remarks: Callable[[Any], list[str]] = lambda module: []  # the parts that stay as they were
    prepare: Callable[[Any], None] = lambda module: None


_RULES: list[Rule] = []


def replaces(owner: str, op: str, **details: Any) -> Callable[[Function], Function]:
    """Register a function as a rule's `run`."""

    def register(run: Function) -> Function:
        _RULES.append(Rule(owner, op, run, **details))
        return run

    return register


def leaves(owner: str, reason: str) -> None:
    """Register a layer that looks fusable and is not, so that the report can say why."""
    _RULES.append(Rule(owner, "", None, obstacle=lambda module: reason))


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def rules_for(cls: type) -> list[Rule]:
    ancestors = {class_name(ancestor) for ancestor in cls.__mro__}
    return [rule for rule in _RULES if rule.owner in ancestors]


def is_plain(module: nn.Module, name: str) -> bool:
    """Whether `module` is exactly the class of that name, with no hook."""
    return class_name(type(module)) == name and not is_intercepted(module)


def is_fused(module: nn.Module) -> bool:
    return isinstance(module, _Fused)


def can_bypass(module: Any, owner: str) -> bool:
    """Whether a parent's rule may do the work of `module`, a fused `owner`, without calling it."""
    if not isinstance(module, _Fused) or is_intercepted(module):
        return False
    rule = module._fastfm_rules[0]
    return rule.owner == owner and rule.obstacle(module) is None


def original_class(module: nn.Module) -> type:
    return module._fastfm_original if isinstance(module, _Fused) else type(module)


def alteration(module: nn.Module, rule: Rule) -> str | None:
    """How `module` differs from the layer that its library ships, if it does."""
    for method in ("forward", rule.method):
        if method in module.__dict__:
            return f"its {method} was replaced"
    if is_intercepted(module):
        return "it has a hook"
    return _class_alteration(original_class(module), rule)


def _class_alteration(cls: type, rule: Rule) -> str | None:
    for method in ("forward", rule.method):
        owner = next(ancestor for ancestor in cls.__mro__ if method in vars(ancestor))
        function = vars(owner)[method]
        # A rule for a helper method serves every model of the same library.
        kin = owner.__module__.partition(".")[0] == rule.owner.partition(".")[0]
        if not (class_name(owner) == rule.owner if method == rule.method else kin):
            return f"{owner.__name__} has its own {method}"
        if function.__module__ != owner.__module__ or hasattr(function, "__wrapped__"):
            return f"its {method} was replaced"
    if rule.run is not None and _arguments(function) != _arguments(rule.run):
        return f"its {rule.method} takes other arguments than in the version that fastfm knows"
    return None


def _arguments(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


class _Fused(nn.Module):
    _fastfm_original: type
    _fastfm_rules: tuple[Rule, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return restore, (self._fastfm_original,), *super().__reduce_ex__(2)[2:]


def restore(cls: type) -> nn.Module:
    """An empty fused `cls`. Pickled models refer to this function, so it must keep its name and place."""
    return object.__new__(fused_class(cls))


@functools.cache
def fused_class(cls: type) -> type:
    rules = tuple(rule for rule in rules_for(cls) if rule.run and _class_alteration(cls, rule) is None)
    if not rules:  # as when a pickle meets another version of its library
        return cls
    methods = {rule.method: _method(rule, getattr(cls, rule.method)) for rule in rules}
    members = {"_fastfm_original": cls, "_fastfm_rules": rules, "__module__": __name__}
    return type(f"Fused{cls.__name__}", (_Fused, cls), members | methods)


def _method(rule: Rule, original: Callable[..., Any]) -> Callable[..., Any]:
    run: Any = rule.run

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _is_transformed((*args, *kwargs.values())) and rule.obstacle(self) is None:
            result = run(self, *args, **kwargs)
            if result is not None:
                return result
        return original(self, *args, **kwargs)

    # Exporters and torch.fx read the signature. Dynamo keeps its caches by code object, so each gets its own.
    method.__code__ = method.__code__.replace()
    return functools.update_wrapper(method, original, assigned=("__doc__",))


def _is_transformed(arguments: tuple) -> bool:
    """Whether torch.jit.trace, torch.fx or torch.func is at work; only the original runs under those."""
    if torch.compiler.is_compiling():
        return False
    return (
        is_jit_tracing()
        or is_transforming()
        or any(isinstance(argument, torch.fx.Proxy) for argument in arguments)
    )
