"""The modules and tensors that a function can reach, so that its program can tell what has become of them."""

import functools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from trilith._driver.builder import Kept

_Place: TypeAlias = tuple[dict[str, Any], str]  # a module's table of parameters, buffers or attributes, and a name

_FARTHEST = 5  # references between a function and a module or tensor that it uses


class Weights:
    """A tensor that a module holds is looked up there at each call. Any other is kept as the object that it is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        reached = _reach(function)
        modules = {id(each): each for root in reached if isinstance(root, Module) for each in root.modules()}
        self._modules = list(modules.values())
        self._places = [place for each in self._modules for place in _places(each)]
        self._homes: dict[int, list[_Place]] = {}  # by a tensor's id
        for table, name in self._places:
            self._homes.setdefault(id(table[name]), []).append((table, name))
        tensors = [*reached, *(table[name] for table, name in self._places)]
        self._reached = {id(each): each for each in tensors if isinstance(each, Tensor)}
        self._tensors = {_memory(each): each for each in sorted(self._reached.values(), key=lambda t: t.requires_grad)}
        self._used: dict[int, list[_Place]] = {}
        self._ties: list[tuple[_Place, _Place]] = []
        self._assumptions: list[Callable[[], bool]] = []
        self._traced: object = None

    @property
    def device(self) -> torch.device | None:
        return next((table[name].device for table, name in self._places if table[name] is not None), None)

    def follow(self, tensor: Tensor) -> Kept:
        """Export may give another object for the same memory, detached from one that needs a gradient."""
        if id(tensor) not in self._reached:
            tensor = self._tensors.get(_memory(tensor), tensor)
        if id(tensor) not in self._homes:
            return tensor
        table, name = self._used.setdefault(id(tensor), self._homes[id(tensor)])[0]
        return functools.partial(table.__getitem__, name)

    def assume(self, holds: Callable[[], bool]) -> None:
        self._assumptions.append(holds)

    def finish(self) -> bool:
        """Ends the trace, and gives whether anything can change. A call need not look at layers that it never runs."""
        used = {id(table) for places in self._used.values() for table, _ in places}
        children = {id(child) for each in self._modules for child in each.children()}
        waiting, self._modules = [each for each in self._modules if id(each) not in children], []
        while waiting:
            self._modules.append(module := waiting.pop())
            for child in module.children():
                tables = {id(table) for each in child.modules() for table, _ in _places(each)}
                waiting += [child] if (not tables or tables & used) and child not in self._modules else []
        self._places = [place for each in self._modules for place in _places(each)]
        self._ties = [(first, other) for first, *others in self._used.values() for other in others]
        self._reached, self._tensors, self._traced = {}, {}, self._state()
        return bool(self._modules or self._assumptions)

    def have_changed(self) -> bool:
        """In a way that needs a new trace: a mode, a submodule, a tie between weights, or a dtype or device."""
        return self._state() != self._traced or not all(holds() for holds in self._assumptions)

    def _state(self) -> tuple[object, ...]:
        tensors = [table.get(name) for table, name in self._places]
        return (
            [(each.training, *each._modules.values()) for each in self._modules],
            [(each.dtype, each.device) if isinstance(each, Tensor) else None for each in tensors],
            [table.get(name) is other.get(alias) for (table, name), (other, alias) in self._ties],
        )


def _places(module: Module) -> list[_Place]:
    tables = [
        each for each in (module._parameters, module._buffers) if isinstance(each, dict)
    ]  # TorchScript's are not.
    attributes = [(vars(module), name) for name, each in vars(module).items() if isinstance(each, Tensor)]
    return [*((table, name) for table in tables for name in table), *attributes]


def _memory(tensor: Tensor) -> Hashable:
    with suppress(RuntimeError, ValueError):  # Not every kind of tensor has a storage.
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _reach(function: object) -> list[object]:
    found, level = {id(function): function}, [function]
    for _ in range(_FARTHEST):
        fresh = {id(each): each for holder in level for each in _references(holder) if id(each) not in found}
        found |= fresh
        level = list(fresh.values())
    return list(found.values())


def _references(holder: object) -> Iterable[object]:
    kind = type(holder)
    if isinstance(holder, FunctionType):
        cells = []
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # It is not yet assigned.
                cells.append(cell.cell_contents)
        return *cells, *map(holder.__globals__.get, holder.__code__.co_names), holder.__defaults__
    if isinstance(holder, MethodType):
        return holder.__self__, holder.__func__
    if isinstance(holder, functools.partial):
        return holder.func, holder.args, holder.keywords
    if isinstance(holder, dict | list | tuple):
        return holder.values() if isinstance(holder, dict) else holder
    if issubclass(kind, type | ModuleType | Tensor) or not kind.__dictoffset__:
        return ()
    return vars(holder).values()
