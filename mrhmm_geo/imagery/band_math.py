"""Validating and evaluating the expressions of derived bands.

An expression may come from a model file, so it is parsed and checked against a list of operators
and functions before numexpr compiles it. Its variables are b1, b2, ..., by band number.
"""

import ast
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

_FUNCTIONS = {"abs", "sqrt", "log", "exp", "where"}
_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub, ast.UAdd
_COMPARISONS = ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq
_STRUCTURE = ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Load
_MAX_LENGTH = 500
_MAX_MAGNITUDE = 1e12
"""Results are clipped to this, so that the squares in the texture features fit in float32."""


def normalize_expression(text: str, numbers_by_name: Mapping[str, int]) -> str:
    """Return `text` with band numbers for names, and floats for all constants.

    `numbers_by_name` has the valid names in lower case. Raise ValueError for anything else.
    """
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it has {len(text)} characters, and the limit is {_MAX_LENGTH}")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(f"it cannot be parsed ({error.msg})") from None
    function_nodes = set()
    numbers = set()
    for node in ast.walk(tree):  # a call precedes its children
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _FUNCTIONS:
            function_nodes.add(node.func)
        elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
            node.value = float(str(node.value))  # powers of integers would have no size limit
        elif isinstance(node, ast.Name) and node not in function_nodes:
            if (number := numbers_by_name.get(node.id.lower())) is None:
                raise ValueError(f"{node.id} is none of the bands {', '.join(numbers_by_name)}")
            node.id = f"b{number}"
            numbers.add(number)
        elif not isinstance(node, (ast.Name, *_STRUCTURE, *_OPERATORS, *_COMPARISONS)):
            raise ValueError(
                "only bands, numbers, + - * / **, comparisons and the functions "
                f"{', '.join(sorted(_FUNCTIONS))} are allowed"
            )
    if not numbers:
        raise ValueError("it uses no band")
    expression = ast.unparse(tree)
    try:
        evaluate_expression(expression, {number: np.ones(1, np.float32) for number in numbers})
    except (ArithmeticError, NotImplementedError, TypeError) as error:
        raise ValueError(f"it cannot be evaluated ({error})") from None
    return expression


def evaluate_expression(expression: str, bands: Mapping[int, np.ndarray]) -> np.ndarray:
    """Evaluate a normalized `expression` on `bands`, by number. An undefined value becomes 0."""
    import numexpr

    variables = {
        f"b{number}": bands[number].astype(np.float32, copy=False)
        for number in _list_band_numbers(expression)
    }
    with np.errstate(over="ignore"):
        values = numexpr.evaluate(expression, variables, {}).astype(np.float32, copy=False)
    np.copyto(values, 0, where=~np.isfinite(values))
    return values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=values)


@lru_cache
def _list_band_numbers(expression: str) -> list[int]:
    names = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    return [int(name.removeprefix("b")) for name in names - _FUNCTIONS]
