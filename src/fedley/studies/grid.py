"""What a study compares, checked as far as it can be without data or PyTorch."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedley.core.config import DATA_KEYS, merge
from fedley.core.errors import Refused, unknown_name
from fedley.core.settings import EXECUTION_KEYS, Settings
from fedley.core.stream_settings import FIFTHS, StreamSettings
from fedley.core.validation import validated
from fedley.methods import find_part, registered
from fedley.records import migrations
from fedley.records.study import NAMED_POINT, AutoSeeds
from fedley.report.ranking import looks_up_to
from fedley.report.scores import BY_KEY, SCORES
from fedley.runs.request import split_method
from fedley.studies.parsing import AUTOMATIC_SEEDS, Listed, plain_value
from fedley.studies.settings import DEFAULT_CAP, MOST_RUNS, StudySettings

DEFAULT_SEEDS = 3
_WHOLE_STUDY = {"arm", "point", "seed", "seeds", "fold", "tune", "vary", *EXECUTION_KEYS, *StudySettings.model_fields}


@dataclass(frozen=True)
class Choice:
    """One value for each of several settings."""

    values: dict[str, Any]
    #: The same, as tables show them.
    shown: dict[str, Any]


@dataclass(frozen=True)
class Axes:
    """Settings with several values each, of which a study takes every combination."""

    #: Setting → its values, each as given and as shown.
    given: dict[str, tuple[Any, ...]]
    shown: dict[str, list[Any]]

    @classmethod
    def of(cls, lists: Mapping[str, Listed]) -> "Axes":
        given = {key: listed.values for key, listed in lists.items()}
        return cls(given, {key: _shown(key, values) for key, values in given.items()})

    @property
    def size(self) -> int:
        return math.prod(map(len, self.given.values()))

    def choices(self) -> Iterator[Choice]:
        for values, shown in zip(product(*self.given.values()), product(*self.shown.values()), strict=True):
            chosen = dict(zip(self.given, values, strict=True))
            named = chosen.pop(NAMED_POINT, {})
            yield Choice(chosen | named, dict(zip(self.given, shown, strict=True)))


@dataclass(frozen=True)
class Grid:
    """A study: its arms × its varied settings × its seeds, and what is tuned."""

    shared: dict[str, Any]
    #: By its label, each arm's method and its own settings.
    arms: dict[str, dict[str, Any]]
    varied: Axes
    tuned: Axes
    seeds: list[int]
    #: The folds that the user chose. If there are none, `folds` means all of them.
    folds: tuple[Any, ...]
    #: Its `baseline` is an arm's label.
    settings: StudySettings
    #: For the whole study; every permitted core if None.
    workers: int | None
    #: If set, `seeds` are the most that an arm may get.
    auto_seeds: AutoSeeds | None
    #: Whether `score = "auto"` looks only at the target and the tasks, as a paper does.
    usual_score: bool = False

    @property
    def most_runs(self) -> int:
        """An estimate, since the data decides how many sites and trials there are."""
        folds = str(self.shared.get("folds", 1))
        runs = len(self.seeds) * (len(self.folds) or (int(folds) if folds.isdecimal() else FIFTHS))
        trials = self.tuned.size * (self.settings.tune_seeds or 1) if self.tuned.given else 0
        return len(self.arms) * self.varied.size * (runs + trials)


def read_grid(*sources: Mapping[str, Any]) -> Grid:
    """Merge the results of `parse_settings`, of which later ones win, and check the study that they describe."""
    values = migrations.config(merge(*sources))
    for key in sorted(values.keys() - {"arm", "point", *Settings.model_fields, *StudySettings.model_fields}):
        # A part's name is refused later, in better words.
        if "." not in key and key not in registered("method"):
            known = [*Settings.model_fields, *StudySettings.model_fields, "arm", "point", "seeds", "tune", "vary"]
            raise unknown_name("setting", key, known)
    for key, value in values.items():
        if isinstance(value, Listed):
            _check_listed(key, value)

    study = validated(StudySettings, {key: values.pop(key) for key in StudySettings.model_fields if key in values})
    workers = validated(Settings, {"workers": values.pop("workers", None)}).workers
    auto = _auto_seeds(study, values.get("seed"))
    # The scores of a user's own target may have any range.
    if isinstance(target := values.get("target", "auto"), str) and ":" not in target:
        _check_fractions(study, validated(Settings, {"score": values.get("score", "auto")}).score)
    given = values.pop("seed", Listed(tuple(range(DEFAULT_SEEDS))))
    numbers = range(auto.looks[-1]) if auto else _each(given)
    seeds = _shown("seed", [validated(StreamSettings, {"seed": seed}).seed for seed in numbers])
    folds = _each(values.pop("fold", Listed(())))
    _shown("fold", folds)
    arms = _arms(_each(values.pop("method")) if "method" in values else (), values.pop("arm", []))

    lists = {key: values.pop(key) for key in list(values) if isinstance(values[key], Listed)}
    varied, tuned = (Axes.of({key: one for key, one in lists.items() if one.tuned is kind}) for kind in (False, True))
    varied = _with_points(varied, values.pop("point", []), lists)
    _check_arms(arms, varied)
    if (study.tune_seeds or 0) > max(len(seeds), FIFTHS):
        raise Refused(
            f"tune_seeds = {study.tune_seeds} is more than the study's seeds, and than five fifths. Lower it."
        )

    study = study.model_copy(update={"baseline": _baseline(study.baseline, arms)})
    grid = Grid(values, arms, varied, tuned, seeds, folds, study, workers, auto)
    if grid.most_runs > MOST_RUNS:
        raise Refused(f"The study has {grid.most_runs:,} runs, over the limit of {MOST_RUNS:,}. Vary less at once.")
    return grid


def _auto_seeds(study: StudySettings, seeds: object) -> AutoSeeds | None:
    if seeds is AUTOMATIC_SEEDS:
        return AutoSeeds(looks=looks_up_to(study.max_seeds or DEFAULT_CAP), margin=study.margin)
    if seeds is None and (study.max_seeds or study.margin is not None):
        raise Refused("max_seeds and margin say when to stop adding seeds. Add --seeds auto, or leave them out.")
    return None


def _check_fractions(study: StudySettings, name: str) -> None:
    """Refuse a percentage in the place of a fraction."""
    score = BY_KEY.get(name)
    # Rounds record neither a cost nor a user's metric, so those are counted on the usual score.
    low, high = score.bounds if score and score in SCORES else (0, 1)
    if study.target_score is not None and not low < study.target_score <= high:
        raise Refused(
            f"target_score = {study.target_score:g} is not valid: it should be over {low:g} and at most {high:g}. "
            "Write a percentage as a fraction, such as 0.8."
        )
    if (study.margin or 0) >= 1 and (name == "auto" or (score and not score.has_units)):
        raise Refused(f"margin = {study.margin:g} is not valid: it should be a fraction, such as 0.01 for one point.")


def _each(value: Any) -> tuple[Any, ...]:
    return value.values if isinstance(value, Listed) else (value,)


def _shown(key: str, values: Sequence[Any]) -> list[Any]:
    shown = [
        f"data {at}" if key in DATA_KEYS and not isinstance(value, str | os.PathLike) else plain_value(value)
        for at, value in enumerate(values)
    ]
    seen = set()
    for value in shown:
        if (mark := repr(value) if isinstance(value, list) else value) in seen:
            raise Refused(f"{key} lists {value!r} twice. Keep one, or give each function a name of its own.")
        seen.add(mark)
    return shown


def _check_listed(key: str, listed: Listed) -> None:
    if key in EXECUTION_KEYS or key in StudySettings.model_fields:
        raise Refused(f"{key} holds for the whole study, so it cannot be varied or tuned. Give it one value.")
    if listed.tuned and (key in StreamSettings.model_fields or key in ("method", "score_on", "validation_fold")):
        raise Refused(f"{key} is part of what is compared, not a way to train, so it cannot be tuned. Vary it instead.")
    if listed.tuned and len(listed.values) < 2:
        raise Refused(f"Tuning {key} needs two or more values, such as --tune {key}=A,B,C.")


def _arms(methods: Sequence[Any], tables: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The listed methods and then the tables, unless a table that names no method takes the one listed."""
    default = Settings.model_fields["method"].default
    if not tables:
        methods = methods or [default]
    elif any("method" not in table for table in tables):
        if len(methods) > 1:
            raise Refused("An arm names no method, and the study lists several. Give each [[arm]] a method.")
        default, methods = methods[0] if methods else default, []
    unlabelled = [*methods, *(table.get("method", default) for table in tables if "label" not in table)]
    # Two classes may have one name, and then only their modules tell them apart.
    names = Counter({_spelt(method): _named(method) for method in unlabelled}.values())

    def label_of(method: object) -> str:
        return _named(method) if names[_named(method)] == 1 else _spelt(method)

    labelled = []
    for table in tables:
        values = {"method": default, **table}
        label = values.pop("label", None)
        labelled.append((label_of(values["method"]) if label is None else str(label).strip(), values))
    listed = [(label_of(method), {"method": method}) for method in methods if label_of(method) not in dict(labelled)]
    for label, count in Counter(label for label, _ in listed + labelled).items():
        if not label or count > 1:
            raise Refused(
                f"Two arms are called {label!r}, or one has no name. Give each arm a label of its own: in an [[arm]] "
                'table, or in Python as arms=[{"label": "strong", "method": ...}].'
            )
    return dict(listed + labelled)


def _baseline(given: str | None, arms: Mapping[str, Mapping[str, Any]]) -> str:
    """An arm's label. An arm of one's own parts may be given as its method was."""
    if given is None or given in arms:
        return given or next(iter(arms))
    for label, values in arms.items():
        if values["method"] == given:
            return label
    raise unknown_name("baseline", given, arms, " among the study's arms")


def _with_points(varied: Axes, tables: Sequence[Mapping[str, Any]], lists: Mapping[str, Listed]) -> Axes:
    """Named points are one more axis, whose values each set several settings."""
    if not tables:
        return varied
    labels = [str(table.get("label", "")).strip() for table in tables]
    points = tuple({key: value for key, value in table.items() if key != "label"} for table in tables)
    if not all(labels) or len(set(labels)) < len(labels):
        raise Refused('Two points have one label, or one has none. Give each [[point]] its own, as in label = "Easy".')
    for label, point in zip(labels, points, strict=True):
        for key in point:
            if key in lists or key.partition(".")[0] in {"method", *_WHOLE_STUDY}:
                cause = "is also varied or tuned" if key in lists else "all points share"
                raise Refused(f"The point {label} sets {key}, which {cause}. Take it out of the [[point]].")
    return Axes({NAMED_POINT: points, **varied.given}, {NAMED_POINT: labels, **varied.shown})


def _named(method: object) -> str:
    """The method's name, in which a part that is given as module:Class has its own name."""
    return _spelt([find_part(part) if isinstance(part, str) and ":" in part else part for part in split_method(method)])


def _spelt(method: object) -> str:
    return "+".join(part if isinstance(part, str) else str(plain_value(part)) for part in split_method(method))


def _check_arms(arms: Mapping[str, Mapping[str, Any]], varied: Axes) -> None:
    several = set(varied.given).union(*varied.given.get(NAMED_POINT, ()))
    for label, values in arms.items():
        for key in values:
            if key.partition(".")[0] in _WHOLE_STUDY:
                raise Refused(f"The arm {label} sets {key}, which all arms share. Move it above the first [[arm]].")
            if key in several:
                raise Refused(f"The arm {label} sets {key}, which the study varies. Keep one of the two.")
