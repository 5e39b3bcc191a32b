"""What a claim's rule can name: measures of the runs that it selects, and the studies' arms and values."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedley.core.config import flatten
from fedley.core.errors import Refused, RunFailed, some_of, unknown_name
from fedley.core.imports import import_object
from fedley.core.settings import Settings
from fedley.records.run import Run
from fedley.report.formatting import settings_text
from fedley.report.outcomes import Study
from fedley.report.scores import BY_KEY, SCORES, score_named
from fedley.report.statistics import Measured, mean_of, measured
from fedley.studies.claims.measures import Measure, rounds_to_reach
from fedley.studies.claims.preset import Claim, Preset, study_name
from fedley.studies.claims.quantities import NotTested, Number, Quantity
from fedley.studies.grid import Grid
from fedley.studies.parsing import plain_value

Reading = Callable[[Run, int], float | None]

_UNDEFINED = Measured(math.nan)


@dataclass(frozen=True)
class Evidence:
    preset: Preset
    claim: Claim
    grids: Mapping[str, Grid]
    #: None before training, when a rule is only tried out and every number is NaN.
    studies: Mapping[str, Study] | None

    def names(self) -> dict[str, Any]:
        measures = {key: Measure(summary=key) for key in BY_KEY if key not in self.preset.points} | self.preset.measures
        return {
            **self.preset.points,
            **{name: partial(self._measure, name, measure) for name, measure in measures.items()},
            "rounds_to": self._rounds_to,
            "arms": lambda study=None: self._others(study=study),
            "others": self._others,
            "values": self._values,
        }

    def _measure(self, name: str, measure: Measure, /, *selectors: Any, **settings: Any) -> Quantity:
        if not measure.function:
            score = measure.summary if BY_KEY.get(measure.summary or "") in SCORES else None
            return self._over_runs(name, lambda run, _: measure.of(run), selectors, settings, score)
        call = partial(self._call, measure.function)
        if not measure.seeds:
            return self._over_runs(name, lambda run, _: call(run), selectors, settings)
        values = (None if self.studies is None else call(seed, *selectors, **settings) for seed in range(measure.seeds))
        return Quantity({seed: _UNDEFINED if value is None else Measured(value) for seed, value in enumerate(values)})

    def _rounds_to(self, accuracy: Number, /, *selectors: Any, **settings: Any) -> Quantity:
        if not isinstance(accuracy, Quantity | int | float):
            raise TypeError("the accuracy to reach comes first")

        def read(run: Run, seed: int) -> float:
            target = accuracy.by_seed.get(seed, _UNDEFINED).value if isinstance(accuracy, Quantity) else accuracy
            return math.nan if math.isnan(target) else rounds_to_reach(run, target)

        return self._over_runs("accuracy", read, selectors, settings)

    def _call(self, reference: str, /, *arguments: Any, **options: Any) -> float | None:
        function = load_function(self.preset, reference)
        try:
            value = function(*arguments, **options)
            return None if value is None else float(value)
        except Exception as error:
            raise RunFailed(
                f"The measure {reference} failed ({type(error).__name__}: {error}). Correct it; the same command "
                "then judges the finished runs again."
            ) from error

    def _over_runs(
        self, name: str, read: Reading, selectors: tuple[Any, ...], settings: dict[str, Any], key: str | None = None
    ) -> Quantity:
        """For each seed, the mean over its folds and the points that the selection leaves open."""
        if not (selectors and isinstance(selectors[0], str) and all(isinstance(one, dict) for one in selectors[1:])):
            raise TypeError("a measure takes an arm's label, then any named points and settings")
        study, arm = self._study(settings.pop("study", None)), selectors[0]
        grid = self.grids[study]
        self._others(arm, study=study)
        point = self._point(study, arm, [self._claims_point(), *selectors[1:], settings])
        if self.studies is None:
            return Quantity(dict.fromkeys(grid.seeds, _UNDEFINED))

        by_seed: dict[int, list[Measured]] = {seed: [] for seed in grid.seeds}
        summaries, readings = [], []
        for outcome in self.studies[study].outcomes:
            entry, value = outcome.entry, None
            if entry.arm == arm and all(entry.point[setting] == wanted for setting, wanted in point.items()):
                if outcome.status == "finished" and outcome.run:
                    summaries.append(outcome.summary)
                    readings.append(value := read(outcome.run, entry.seed))
                replicates = outcome.run.replicates if outcome.run else {}
                by_seed[entry.seed].append(_UNDEFINED if value is None else measured(value, replicates, key or ""))
        if readings and all(value is None for value in readings):
            raise NotTested(f"The runs of {arm} record no {name}.")
        means = {seed: mean_of(values) for seed, values in by_seed.items()}
        if not (key and summaries):
            return Quantity(means)
        protocols = frozenset(json.dumps(summary["protocol"], sort_keys=True) for summary in summaries)
        score = score_named(key, summaries[0])
        return Quantity(means, protocols, min(map(score.step, summaries)), score.bounds)

    def _study(self, given: str | None) -> str:
        name, studies = given or self.claim.study, self.preset.studies
        if name is None and len(studies) != 1:
            raise Refused(f"It names no study. Give it one of: {some_of(sorted(studies), 20)}.")
        name = min(studies) if name is None else str(name)
        if study_name(name) not in self.grids:
            raise NotTested(f"This scale has no study {name}.")
        return study_name(name)

    def _others(self, *arms: Any, study: str | None = None) -> list[str]:
        labels = list(self.grids[self._study(study)].arms)
        for arm in arms:
            if arm not in labels:
                raise NotTested(f"The study {self._study(study)} has no arm {arm} at this scale.")
        return [label for label in labels if label not in arms]

    def _values(self, setting: str, study: str | None = None) -> list[Any]:
        grid = self.grids[self._study(study)]
        return _values_of(_key(setting, grid), grid, {})

    def _claims_point(self) -> dict[str, Any]:
        at = self.claim.at
        if not isinstance(at, str):
            return flatten(at)
        if at not in self.preset.points:
            raise unknown_name("point", at, self.preset.points)
        return self.preset.points[at]

    def _point(self, study: str, arm: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
        """The varied settings that the layers fix. Any other must have the value asked for."""
        grid = self.grids[study]
        wanted = {_key(setting, grid): plain_value(value) for layer in layers for setting, value in layer.items()}
        for key, value in wanted.items():
            if value not in _values_of(key, grid, grid.arms[arm]):
                raise NotTested(f"The study {study} has no {settings_text({key: value})} at this scale.")
        return {key: value for key, value in wanted.items() if key in grid.varied.shown}


def load_function(preset: Preset, reference: str) -> Callable[..., Any]:
    """A file that it names is looked for beside the preset first."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py") and (preset.path.parent / location).is_file():
        reference = f"{preset.path.parent / location}:{name}"
    function: Callable[..., Any] = import_object(reference)
    if not callable(function):
        raise Refused(f"The measure {reference} is not a function. Name one, as module:function.")
    return function


def _key(setting: str, grid: Grid) -> str:
    """An argument's name can hold no dot, so `fedeas.beta` is also `fedeas_beta` or, if no other is, `beta`."""
    keys = {*grid.varied.shown, *grid.shared}.union(*grid.arms.values())
    if setting in keys or setting in Settings.model_fields:
        return setting
    found = [key for key in keys if setting in (key.replace(".", "_").replace("-", "_"), key.rpartition(".")[2])]
    if len(found) > 1:
        raise Refused(f"{setting} could be {some_of(sorted(found))}. Write it as PART_NAME.")
    if not found:
        raise NotTested(f"This scale does not set {setting}.")
    return found[0]


def _values_of(key: str, grid: Grid, own: Mapping[str, Any]) -> list[Any]:
    """The values that a setting takes in a study, for an arm with these settings of its own."""
    default = Settings.model_fields[key].default if key in Settings.model_fields else None
    value = own.get(key, grid.shared.get(key, default))
    return grid.varied.shown.get(key, [None if value is None else plain_value(value)])
