"""Parse kernel expressions such as "Matern52 + Periodic(period=1)" without executing them."""

import ast
import difflib
import inspect
import operator
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpppl.cli.tables import find_column
from gpppl.inputs.columns import DAY, normalize_utc_offsets
from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.registry import NAMED_KERNELS
from gpppl.utils.types import TableLike

DAYS_PER_UNIT = {
    "second": 1 / 86_400,
    "minute": 1 / 1440,
    "hour": 1 / 24,
    "day": 1.0,
    "week": 7.0,
    "month": 365.2425 / 12,
    "quarter": 365.2425 / 4,
    "year": 365.2425,
}
MAX_EXPRESSION_LENGTH = 2000
_DURATION = rf"(\d+(?:\.\d+)?)? *({'|'.join(DAYS_PER_UNIT)})s?"

type Operand = Kernel | float
type Argument = Operand | list[Argument]

_OPERATORS: dict[type, Callable[..., Operand]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


def parse_kernel(expression: str, X: TableLike) -> Kernel:
    """Return the kernel that `expression` describes. Column names refer to `X`."""
    inputs = read_inputs(X)
    try:
        kernel = _evaluate_node(_parse_expression(expression), inputs)
        if not isinstance(kernel, Kernel):
            raise ValueError(f"it names no kernel. The kernels are {', '.join(NAMED_KERNELS)}.")
        return kernel
    except SyntaxError as error:
        reason = f"{error.msg.split('. ')[0]}. An example: Matern52 + Periodic(period=12)"
    except RecursionError, MemoryError:
        reason = "it is too large."
    except ArithmeticError:
        reason = "its arithmetic gives no finite number."
    except (ValueError, TypeError) as error:
        reason = str(error)
    raise ValueError(f"Can't read the kernel {expression[:80]!r}: {reason}")


def list_named_columns(expression: str) -> list[str]:
    """Return the column names in any `active_dims`, or none if the expression is invalid."""
    try:
        nodes = list(ast.walk(_parse_expression(expression)))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return []
    arguments = (x.value for x in nodes if isinstance(x, ast.keyword) and x.arg == "active_dims")
    names = (_extract_text(x) for argument in arguments for x in ast.walk(argument))
    return [name for name in names if name]


def _parse_expression(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"it is longer than {MAX_EXPRESSION_LENGTH} characters.")
    # A shell strips the inner quotes of "Periodic(period="1 year")".
    source = re.sub(rf"(?<==) *({_DURATION}) *(?=[,)])", r"'\1'", expression, flags=re.IGNORECASE)
    return ast.parse(" ".join(source.splitlines()).strip(), mode="eval").body


def _evaluate_node(node: ast.expr, inputs: Inputs) -> Operand:
    """Evaluate `node` to a kernel or a number."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _apply_operator(ast.Sub(), 0, _evaluate_node(operand, inputs))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply_operator(op, _evaluate_node(left, inputs), _evaluate_node(right, inputs))
        case ast.Name(id=name):
            return _build_kernel(name, [], [], inputs)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
            return _build_kernel(name, arguments, keywords, inputs)
    raise ValueError(f"{ast.unparse(node)} is not a kernel, a number, or a sum or product of them.")


def _apply_operator(op: ast.operator, left: Operand, right: Operand) -> Operand:
    if isinstance(left, Kernel) or isinstance(right, Kernel):
        if not isinstance(op, ast.Add | ast.Mult):
            raise ValueError("kernels combine with + and * only.")
        return _OPERATORS[type(op)](left, right)
    # With floats, 9**9**9 overflows immediately. With integers it would exhaust memory.
    return _OPERATORS[type(op)](float(left), float(right))


def _build_kernel(
    name: str, arguments: list[ast.expr], keywords: list[ast.keyword], inputs: Inputs
) -> Kernel:
    names_by_key = {kernel_name.lower(): kernel_name for kernel_name in NAMED_KERNELS}
    if name.lower() not in names_by_key:
        suggestions = difflib.get_close_matches(name.lower(), names_by_key, n=1)
        hint = (
            f"Did you mean {names_by_key[suggestions[0]]}?"
            if suggestions
            else f"Use one of {', '.join(NAMED_KERNELS)}."
        )
        raise ValueError(f"there is no kernel {name}. {hint}")
    kernel_class = NAMED_KERNELS[names_by_key[name.lower()]]
    signature = inspect.signature(kernel_class)
    # X is omitted from expressions, and is bound to the table's inputs.
    expression_signature = signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name != "X"]
    )
    keyword_nodes = {str(keyword.arg): keyword.value for keyword in keywords}
    try:
        nodes = expression_signature.bind(*arguments, **keyword_nodes).arguments
    except TypeError as error:
        parameter_list = ", ".join(f"{parameter}=" for parameter in expression_signature.parameters)
        raise ValueError(f"{kernel_class.__name__} takes {parameter_list} ({error}).") from None

    values: dict[str, object] = {"X": inputs} if "X" in signature.parameters else {}
    columns = list(range(len(inputs.is_date)))
    if "active_dims" in nodes:
        columns = _read_columns(nodes.pop("active_dims"), inputs)
        has_text_names = all(isinstance(name, str) for name in inputs.names or [None])
        values["active_dims"] = [inputs.labels[x] for x in columns] if has_text_names else columns
    for parameter, node in nodes.items():
        if parameter in ("kernel", "reference"):
            values[parameter] = _evaluate_node(node, inputs)
        elif parameter == "lonlat":
            values[parameter] = _read_flag(parameter, node)
        else:
            values[parameter] = _read_argument(parameter, node, inputs, columns)
    kernel = kernel_class(**values)
    _check_period_aliasing(kernel.get_period(), inputs, columns)
    return kernel


def _read_flag(parameter: str, node: ast.expr) -> bool:
    if (text := ast.unparse(node).casefold()) not in ("true", "false"):
        raise ValueError(f"{parameter} must be True or False, not {ast.unparse(node)}.")
    return text == "true"


def _extract_text(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=text) | ast.Constant(value=str() as text):
            return text
    return None


def _read_columns(node: ast.expr, inputs: Inputs) -> list[int]:
    labels = inputs.labels
    columns = []
    for item in node.elts if isinstance(node, ast.List | ast.Tuple) else [node]:
        if (name := _extract_text(item)) is not None:
            columns.append(labels.index(find_column(name, labels)))
        elif type(index := _evaluate_node(item, inputs)) is int and index < len(labels):
            columns.append(index)
        else:
            raise ValueError(
                f"active_dims takes the names of inputs, or indices from 0 to "
                f"{len(labels) - 1}, not {ast.unparse(item)}."
            )
    return columns


def _read_argument(parameter: str, node: ast.expr, inputs: Inputs, columns: list[int]) -> Argument:
    """Evaluate an argument to numbers. On date columns, durations and dates convert to days."""
    if isinstance(node, ast.List | ast.Tuple):
        is_per_input = len(node.elts) == len(columns) and not isinstance(node.elts[0], ast.List)
        return [
            _read_argument(parameter, item, inputs, [columns[i]] if is_per_input else columns)
            for i, item in enumerate(node.elts)
        ]
    if (text := _extract_text(node)) is None:
        return _evaluate_node(node, inputs)
    duration = re.fullmatch(_DURATION, text.strip().lower())
    is_point = parameter in ("c", "centers", "points", "domain")
    if not (re.match(r"\d{4}-\d", text) if is_point else duration):
        example = "a date such as '2024-01-31'" if is_point else "a time such as '2 weeks'"
        raise ValueError(f"{parameter} must be a number or, on dates, {example}, not {text!r}.")
    numeric_labels = [inputs.labels[column] for column in columns if not inputs.is_date[column]]
    if numeric_labels:
        advice = "Choose the dates with active_dims=" if any(inputs.is_date) else "Give a number"
        raise ValueError(
            f"{text!r} is for dates, but {numeric_labels[0]!r} holds numbers. {advice}."
        )
    if duration:
        return float(duration[1] or 1) * DAYS_PER_UNIT[duration[2]]
    date = pd.to_datetime(normalize_utc_offsets(pd.Series([text]))[0], utc=True)
    return (date - pd.Timestamp(0, tz="UTC")) / DAY


def _check_period_aliasing(period: ArrayLike | None, inputs: Inputs, columns: list[int]) -> None:
    """Reject a period that divides every date difference, such as period=1 meant as a year.

    On a date column, a number without a unit is in days.
    """
    if period is None or np.size(period) not in (1, len(columns)):
        return
    for days, column in zip(np.broadcast_to(period, len(columns)), columns, strict=True):
        cycles = (inputs.values[:, column] - inputs.values[0, column]) / days
        if inputs.is_date[column] and cycles.any() and np.allclose(cycles, cycles.round(), 0, 1e-6):
            raise ValueError(
                f"a period of {days:g} day(s) is at the same phase on every date in "
                f"{inputs.labels[column]!r}. Give a longer one with its unit, as in period=year."
            )
