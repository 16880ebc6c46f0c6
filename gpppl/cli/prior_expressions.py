"""Parse priors such as "ls=InverseGamma(5, 20)" without executing them."""

import ast
import inspect
from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

from gpppl.cli.expressions import MAX_EXPRESSION_LENGTH
from gpppl.presets.distributions import PRIOR_FAMILIES
from gpppl.utils.types import Array

_MAX_SHAPE = 20_000
_CLASS_NAMES = {x.class_name.lower(): x.class_name for x in PRIOR_FAMILIES.values()}
_EXAMPLE = 'An example: --prior "ls=InverseGamma(5, 20)"'


def parse_priors(expressions: Sequence[str]) -> dict[str, TensorVariable]:
    """Return the distribution of each NAME=DISTRIBUTION(…), with PyMC's names and arguments."""
    priors = {}
    for expression in expressions:
        try:
            name, distribution = _parse_prior(expression)
        except SyntaxError, RecursionError, MemoryError:
            raise ValueError(f"Can't read the prior {expression[:80]!r}. {_EXAMPLE}") from None
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"Can't read the prior {expression[:80]!r}: {error}") from None
        if name in priors:
            raise ValueError(f"--prior gives {name!r} twice.")
        priors[name] = distribution
    return priors


def _parse_prior(expression: str) -> tuple[str, TensorVariable]:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"it is longer than {MAX_EXPRESSION_LENGTH} characters.")
    name, _, source = expression.partition("=")
    match ast.parse(source.strip(), mode="eval").body:
        case ast.Call(func=ast.Name(id=class_name), args=arguments, keywords=keywords):
            nodes = {str(keyword.arg): keyword.value for keyword in keywords}
            return name.strip(), _build_distribution(class_name, arguments, nodes)
    raise ValueError(f"it needs a variable's name, =, and a distribution. {_EXAMPLE}")


def _build_distribution(
    class_name: str, arguments: list[ast.expr], keywords: dict[str, ast.expr]
) -> TensorVariable:
    if class_name.lower() not in _CLASS_NAMES:
        raise ValueError(f"{class_name} is not one of {', '.join(_CLASS_NAMES.values())}.")
    class_name = _CLASS_NAMES[class_name.lower()]
    create_distribution = getattr(pm, class_name).dist
    shape = _read_shape(keywords.pop("shape")) if "shape" in keywords else None
    # PyMC makes some parameters keyword-only, and passes unknown keywords on to PyTensor.
    parameters = [
        parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(create_distribution).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name != "tau"
    ]
    try:
        nodes = inspect.Signature(parameters).bind(*arguments, **keywords).arguments
    except TypeError as error:
        parameter_list = ", ".join(f"{parameter.name}=" for parameter in parameters)
        raise ValueError(f"{class_name} takes {parameter_list} and shape= ({error}).") from None
    values = {name: _read_numbers(node) for name, node in nodes.items()}
    return create_distribution(**values, shape=shape)


def _read_numbers(node: ast.expr) -> Array:
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else None
    return np.array(_read_number(node) if items is None else [_read_number(x) for x in items])


def _read_number(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_read_number(operand)
    raise ValueError(f"{ast.unparse(node)} is not a number.")


def _read_shape(node: ast.expr) -> int:
    size = _read_number(node)
    if not (1 <= size <= _MAX_SHAPE and size.is_integer()):
        raise ValueError(f"shape must be a whole number from 1 to {_MAX_SHAPE:,}.")
    return int(size)
