"""A digest of the user's own code, so that results from before an edit never pass for those after it."""

import ast
import hashlib
import inspect
import re
import textwrap
from types import CodeType

from torch import nn

from fedley.parts.method import Method

_LIBRARIES = ("abc", "builtins", "fedley", "pydantic", "torch", "typing")


def code_digest(method: Method, own_module: nn.Module | None) -> str | None:
    """Covers the classes of parts and layers, and the model's structure, but no function that they call."""
    layers = [] if own_module is None else list(own_module.modules())
    classes = {
        kind: None
        for thing in (*method.parts, *layers)
        for kind in type(thing).__mro__
        if kind.__module__.partition(".")[0] not in _LIBRARIES
    }
    texts = [_definition(kind) for kind in classes]
    if own_module is not None:
        shapes = [(name, tuple(tensor.shape)) for name, tensor in own_module.state_dict().items()]
        texts += [re.sub(r"0x[0-9a-fA-F]+", "", repr(own_module)), repr(shapes)]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest() if texts else None


def _definition(kind: type) -> str:
    """Its source without comments or layout or, in a notebook, which keeps none, its compiled methods."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    except (OSError, SyntaxError, TypeError):
        functions = (getattr(value, "__func__", value) for _, value in sorted(vars(kind).items()))
        return repr([_compiled(function.__code__) for function in functions if inspect.isfunction(function)])


def _compiled(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_name, value.co_code, value.co_names, [_compiled(each) for each in value.co_consts]
    # The order of a set changes from one process to the next.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
