"""What a model predicts. Each target has a file, and a line in `TARGETS`. None loads PyTorch until it trains."""

from collections.abc import Callable, Mapping
from typing import Any

from fedley.core.errors import Refused, unknown_name
from fedley.core.imports import import_object
from fedley.targets.generation import Generation
from fedley.targets.multiclass import Multiclass
from fedley.targets.multilabel import Multilabel
from fedley.targets.regression import Regression
from fedley.targets.segmentation import Segmentation
from fedley.targets.survival import Survival
from fedley.targets.target import Target

__all__ = [
    "SCORES",
    "TARGETS",
    "Generation",
    "Multiclass",
    "Multilabel",
    "Regression",
    "Segmentation",
    "Target",
    "find_target",
    "read_target",
]

TARGETS: dict[str, type[Target]] = {
    kind.name: kind for kind in (Multiclass, Multilabel, Regression, Survival, Generation, Segmentation)
}

#: Every summary has all of these, with null for those of other targets.
SCORES = tuple(dict.fromkeys(key for kind in TARGETS.values() for key in kind.scores + kind.details))

#: The users' own targets that this process was given, by name. One from a notebook or a function cannot be imported.
_GIVEN: dict[str, type[Target]] = {}


def find_target(name: str) -> type[Target]:
    return TARGETS.get(name) or _GIVEN.get(name) or given_target(name)


def given_target(target: object) -> type[Target]:
    """The class that a user means by a name, by `module:Class` or by itself. `find_target` knows it from then on."""
    if isinstance(target, str) and ":" not in target:
        if target not in TARGETS:
            raise unknown_name("target", target, ["auto", *TARGETS])
        return TARGETS[target]
    kind = import_object(target) if isinstance(target, str) else target
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        raise Refused(f"target = {target!r} is not valid: it should be a name, or a subclass of fedley.Target.")
    scores = getattr(kind, "scores", None)
    if lacking := sorted(kind.__abstractmethods__) + ["scores"] * (not (isinstance(scores, tuple) and scores)):
        raise Refused(f"The target {kind.__name__} lacks {', '.join(lacking)}. docs/targets.md shows a whole one.")
    if isinstance(kind.lower_is_better, str) or not {*kind.lower_is_better} <= {*kind.scores}:
        raise Refused(f"In the target {kind.__name__}, lower_is_better should be a tuple of some of its scores.")
    _GIVEN[kind.name] = kind
    return kind


def read_target(document: Mapping[str, Any], find: Callable[[str], type[Target]] = find_target) -> Target:
    """The target that `Target.document` stored."""
    fields: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in document.items()
    }
    return find(fields.pop("name"))(**fields)
