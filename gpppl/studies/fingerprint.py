"""A digest of a model or a sampler that, unlike a pickle, is the same in every process."""

import hashlib
import sys
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from gpppl.models.pymc_kernels import GraphKernel
from gpppl.solvers.base import Solver
from gpppl.studies.saved_names import (
    Sources,
    get_saved_name,
    list_sources,
    select_saved_attributes,
    translate_graph_kernel,
    translate_node_inputs,
)


def compute_fingerprint(value: object) -> str:
    """Return a digest of `value` and of every object that it refers to."""
    return _Hasher().compute_digest(value)


class _Hasher:
    """A recursive hash, memoized by object identity."""

    def __init__(self) -> None:
        # Each entry keeps its object alive, so that the id is not reused.
        self._cache: dict[int, tuple[object, str]] = {}
        self._sources: Sources = {}

    def compute_digest(self, value: object) -> str:
        if value is None or isinstance(value, bool | int | float | complex | str):
            return repr(value)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()[:32]
        if id(value) not in self._cache:
            self._cache[id(value)] = value, "cycle"
            saved_name = get_saved_name(type(value))
            type_name = saved_name.name if saved_name else type(value).__name__
            text = "\n".join([type_name, *map(self.compute_digest, self._list_parts(value))])
            self._cache[id(value)] = value, self.compute_digest(text.encode())
        return self._cache[id(value)][1]

    def _list_parts(self, value: object) -> list[object]:
        match value:
            case np.ndarray() | np.generic():
                content = value.tolist() if value.dtype == object else value.tobytes()
                return [str(value.dtype), value.shape, content]
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return [*sorted(map(self.compute_digest, value))]
            case Mapping():
                return [*sorted(map(self.compute_digest, value.items()))]
            case pm.Model():
                self._sources |= list_sources(value)
                initial_values = {rv.name: x for rv, x in value.rvs_to_initial_values.items()}
                return [dict(value.named_vars), value.logp(sum=False), initial_values]
            case Variable():
                return self._list_variable_parts(value)
            case Op():
                return _list_op_parts(value)
            case GraphKernel():
                return _list_pickled_parts(translate_graph_kernel(value, self._sources))
            case Solver():
                # A solver's other attributes are caches.
                return [value.points]
            case ModuleType():
                return [value.__name__]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case type() | FunctionType():
                return _list_definition_parts(value)
        return _list_pickled_parts(value)

    def _list_variable_parts(self, variable: Variable) -> list[object]:
        if isinstance(variable.type, RandomType) and variable.owner is None:
            return []
        if isinstance(variable, Constant):
            return [variable.data]
        if isinstance(variable, SharedVariable):
            return [variable.get_value(borrow=True)]
        if variable.owner is None:
            return [variable.name, str(variable.type)]
        # Hashing in topological order keeps a deep graph within the recursion limit.
        if any(x.owner and id(x) not in self._cache for x in variable.owner.inputs):
            for node in toposort(variable.owner.inputs):
                for output in node.outputs:
                    self.compute_digest(output)
        inputs = translate_node_inputs(variable.owner, self._sources)
        return [variable.name, variable.owner.op, variable.index, *inputs]


def _list_op_parts(op: Op) -> list[object]:
    if isinstance(op, HasInnerGraph) and op.fgraph.outputs:
        return [op.fgraph.outputs]
    if hasattr(op, "__props__"):
        return [tuple(getattr(op, name) for name in op.__props__)]
    public_attributes = {name: x for name, x in vars(op).items() if not name.startswith("_")}
    return [select_saved_attributes(op, public_attributes)]


def _list_definition_parts(value: type | FunctionType) -> list[object]:
    """Identify a library's definition by name, and a user's by its code, closure and globals."""
    if saved_name := get_saved_name(value):
        return [saved_name.module, saved_name.name]
    package = (value.__module__ or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package == "gpppl" or package in sys.stdlib_module_names or "-packages" in path
    if is_library and "<" not in value.__qualname__:
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        members = {key: x for key, x in vars(value).items() if key == "__call__" or key[:2] != "__"}
        return [value.__name__, members, value.__bases__]
    code = value.__code__
    scope = {} if is_library else value.__globals__
    used_globals = {name: scope[name] for name in _collect_names(code) if name in scope}
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return [code, value.__defaults__, value.__kwdefaults__, cells, used_globals]


def _collect_names(code: CodeType) -> set[str]:
    nested_names = (_collect_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*nested_names)


def _list_pickled_parts(value: object) -> list[object]:
    """Return what pickle would save of `value`."""
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return [getattr(value, "__wrapped__", None) or getattr(value, "fget", None)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    if get_saved_name(type(value)) and isinstance(reduced[2], dict):
        reduced = *reduced[:2], select_saved_attributes(value, reduced[2]), *reduced[3:]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
