"""Recognising another library's layer, and replacing one of its methods.

A fused module is the same object, moved to a generated subclass of its class. Unlike a function stored
on the instance, that survives `copy.copy` and `nn.DataParallel`. Rules read the module anew on each call,
so a hook or a table that arrives after fusing is honoured: where a rule declines, the original method runs.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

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
    covers: tuple[str, ...] = ()  # children whose work it does, and which are therefore not "left"
    skips: tuple[str, ...] = ()  # other methods that must be the library's, as the rule relies on them
    # For a class that users copy into their own files: its name, and a test of its method.
    subclass: str | None = None
    recognises: Callable[[Any], bool] = lambda method: True


_RULES: list[Rule] = []
_PENALTIES: dict[str, tuple[str, Callable[[Any], Iterable[Tensor]]]] = {}


def replaces(owner: str, op: str, **details: Any) -> Callable[[Function], Function]:
    """Register a function as a rule's `run`."""

    def register(run: Function) -> Function:
        _RULES.append(Rule(owner, op, run, **details))
        return run

    return register


def leaves(reason: str, package: str, *layers: str) -> None:
    """Register layers that have no rule, so that the report can say why."""
    _RULES.extend(Rule(f"{package}.{layer}", "", None, obstacle=lambda module: reason) for layer in layers)


def penalises(owner: str, reason: str) -> Callable[[Function], Function]:
    """Register a function that lists the parameters which a model's loss reads whole."""

    def register(parameters: Function) -> Function:
        _PENALTIES[owner] = reason, parameters
        return parameters

    return register


def penalties_in(model: nn.Module) -> dict[Tensor, str]:
    """The parameters that get a dense gradient from a regulariser, each with the reason."""
    found = {}
    for module in model.modules():
        for owner in _PENALTIES.keys() & map(class_name, type(module).__mro__):
            reason, parameters = _PENALTIES[owner]
            found.update(dict.fromkeys(parameters(module), reason))
    return found


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def rules_for(cls: type) -> list[Rule]:
    ancestors = {class_name(ancestor) for ancestor in cls.__mro__}
    names = {None, *(ancestor.__name__ for ancestor in cls.__mro__)}
    return [rule for rule in _RULES if rule.owner in ancestors and rule.subclass in names]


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
    for method in (rule.method, *rule.skips):
        if method in module.__dict__:
            return f"its {method} was replaced"
    if "forward" in (rule.method, *rule.skips) and is_intercepted(module):
        return "it has a hook"
    return _class_alteration(original_class(module), rule)


def _class_alteration(cls: type, rule: Rule) -> str | None:
    for method in (*rule.skips, rule.method):
        owner = next((ancestor for ancestor in cls.__mro__ if method in vars(ancestor)), None)
        if owner is None:
            return f"it has no {method}, unlike the version that fastfm knows"
        function = vars(owner)[method]
        if rule.subclass:
            expected = owner.__name__ == rule.subclass
        elif method == rule.method:
            expected = class_name(owner) == rule.owner
        else:  # a rule for a helper method serves every model of the same library
            expected = owner.__module__.partition(".")[0] == rule.owner.partition(".")[0]
        if not expected:
            return f"{owner.__name__} has its own {method}"
        if function.__module__ != owner.__module__ or hasattr(function, "__wrapped__"):
            return f"its {method} was replaced"
    if rule.run is not None and _arguments(function) != _arguments(rule.run):
        return f"its {rule.method} takes other arguments than in the version that fastfm knows"
    return None if rule.recognises(function) else f"its {rule.method} differs from the one that fastfm knows"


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


def _method(rule: Rule, original: Any) -> Callable[..., Any]:
    # TorchScript compiles the source of `__wrapped__`, and looks its names up in this function's closure
    # and globals. So those are the original's globals, and the closure has names that hide none of them.
    fastfm_rule: Any = rule
    fastfm_original, fastfm_is_transformed = original, _is_transformed

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not fastfm_is_transformed(args, kwargs) and fastfm_rule.obstacle(self) is None:
            result = fastfm_rule.run(self, *args, **kwargs)
            if result is not None:
                return result
        return fastfm_original(self, *args, **kwargs)

    # Exporters and torch.fx read the signature. Dynamo keeps its caches by code object, so each gets its own.
    rehoused = types.FunctionType(method.__code__.replace(), original.__globals__, closure=method.__closure__)
    return functools.update_wrapper(rehoused, original, assigned=("__doc__", "__annotations__"))


def _is_transformed(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether torch.jit.trace, torch.fx or torch.func is at work; only the original runs under those."""
    if torch.compiler.is_compiling():
        return False
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if type(argument) is not Tensor and isinstance(argument, torch.fx.Proxy):
            return True
    return is_jit_tracing() or is_transforming()
