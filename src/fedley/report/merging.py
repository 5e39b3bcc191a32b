"""Several studies as one: those that were run into one folder, or the folders given to `fedley report`.

A setting in which the studies differ becomes a varied one, so that only runs on equal terms are ranked together.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from fedley.core.config import DATA_KEYS, flatten
from fedley.core.errors import Damaged
from fedley.core.files import read_if_whole
from fedley.core.settings import EXECUTION_KEYS, Settings
from fedley.records.identity import ANSWERS
from fedley.records.run import CONFIG, IDENTITY, RUN_FORMAT, Run
from fedley.records.study import NAMED_POINT, StudyIndex, StudyRun

#: Holds a study's number, where its stream differs from another's though no setting does.
OTHER_STREAM = "stream of study"

_DEFAULTS = {
    key: field.default
    for key, field in Settings.model_fields.items()
    if key not in ("seed", "fold", "method", "eval_every", *EXECUTION_KEYS)
}
_FILES = (*DATA_KEYS, "stream", "proxy_data")
#: These change nothing that the data's digest does not show.
_READING = (*ANSWERS, "inputs")
_SEQUENTIAL = (
    "Some of these runs come from a study that added seeds until its answer was clear. The intervals here do not "
    "allow for that, so they are too narrow. That study's own command gives its verdict."
)
_UNEQUAL_TUNING = "These runs come from studies that were not tuned alike, which favours the methods that got more."
_OTHER_CODE = (
    "Your own code differs between the studies joined here. If the model was edited, and not only a method, their "
    "runs should not be ranked together."
)


@dataclass(frozen=True)
class _Placed:
    entry: StudyRun
    folder: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty if the run has not begun, or the file is damaged."""
        has_begun = self.entry.folder and (self.folder / CONFIG).is_file()
        try:
            return _DEFAULTS | flatten(Run(self.folder).config) if has_begun else {}
        except Damaged:
            return {}

    @cached_property
    def identity(self) -> dict[str, Any]:
        return read_if_whole(self.folder / IDENTITY, RUN_FORMAT)

    @property
    def source(self) -> Any:
        """The digest of the data, whichever fold of it the run has."""
        return self.identity.get("first_digest", self.identity["data_digest"])


def merged(folder: Path, indexes: Sequence[StudyIndex]) -> StudyIndex:
    """Their runs are relative to `folder`. The first gives the baseline and the score, and wins where a run repeats."""
    studies = [[_Placed(entry, (folder / entry.folder).resolve()) for entry in index.runs] for index in indexes]
    shared = [_shared_settings(study) for study in studies]
    keys = _varied_keys(indexes, studies, shared)
    placed = [
        (number, run, point)
        for number, study in enumerate(studies)
        for run in study
        for point in _points(run, keys, shared[number], indexes)
    ]
    # A listed value stands as it was typed, so 1 in one study may be 1.0 in another.
    spellings = {key: [value for index in indexes for value in index.varied.get(key, ())] for key in keys}
    for _, _, point in placed:
        point |= {key: next((one for one in spellings[key] if one == point[key]), point[key]) for key in keys}
    if _mixes_streams(placed):
        placed = [(number, run, point | {OTHER_STREAM: number + 1}) for number, run, point in placed]
    labels = _labels(placed, keys)
    one_data = len({run.source for _, run, _ in placed if run.identity}) <= 1
    runs: dict[str, tuple[bool, StudyRun]] = {}
    tuned = []
    for number, run, point in placed:
        entry = run.entry.model_copy(update={"arm": labels[number, run.entry.arm], "point": point})
        entry.score = indexes[0].score if one_data else entry.score or indexes[number].score
        place, ended = _text([entry.arm, point, entry.seed, entry.fold]), bool(run.config) and Run(run.folder).ended
        if place not in runs or ended > runs[place][0]:
            runs[place] = ended, entry
        for choice in indexes[number].tuned:
            if choice.is_for(run.entry):
                moved = choice.model_copy(update={"arm": entry.arm, "point": point})
                tuned += [moved] * (moved not in tuned)
    entries = [entry for _, entry in runs.values()]
    varied = {
        key: list({_text(one.point[key]): one.point[key] for one in entries}.values()) for key in entries[0].point
    }
    return indexes[0].model_copy(
        update={
            "arms": list(dict.fromkeys(labels.values())),
            "varied": varied,
            "runs": entries,
            "tuned": tuned,
            "score_reasons": {key: why for index in indexes[::-1] for key, why in index.score_reasons.items()},
            "auto_seeds": None,
            "earlier": [],
            "notes": _notes(indexes, studies),
        }
    )


def _notes(indexes: Sequence[StudyIndex], studies: Sequence[Sequence[_Placed]]) -> list[str]:
    tried = {
        frozenset(_text(trial["settings"]) for choice in index.tuned for trial in choice.trials) for index in indexes
    }
    # One digest covers the user's model and parts, so it cannot say which of them changed.
    own_models = [[run for run in study if run.identity.get("settings", {}).get("model") == "own"] for study in studies]
    code = [{run.identity["code_digest"] for run in study} for study in own_models if study]
    applies = {
        _SEQUENTIAL: any(index.auto_seeds for index in indexes),
        _UNEQUAL_TUNING: len(tried) > 1,
        _OTHER_CODE: bool(code) and not set.intersection(*code),
    }
    return [note for note in applies if applies[note] or any(note in index.notes for index in indexes)]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def agreed(configs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings that all these configs have, with one value."""
    first = configs[0] if configs else {}
    return {key: value for key, value in first.items() if all(key in one and one[key] == value for one in configs)}


def _shared_settings(study: Sequence[_Placed]) -> dict[str, Any]:
    return agreed([{key: run.config[key] for key in _DEFAULTS} for run in study if run.config])


def _varied_keys(
    indexes: Sequence[StudyIndex], studies: Sequence[Sequence[_Placed]], shared: Sequence[Mapping[str, Any]]
) -> list[str]:
    keys = dict.fromkeys(key for index in indexes for key in index.varied)
    tuned = {key for index in indexes for choice in index.tuned for key in choice.chosen}
    # Files may have moved, so their digests speak for them.
    begun = [run for study in studies for run in study if run.identity]
    same_data = len({run.source for run in begun}) <= 1
    streams = {((run.entry.seed, run.entry.fold), run.identity["stream_digest"]) for run in begun}
    moved = {*DATA_KEYS, *_READING} if same_data else set()
    moved |= {"stream"} if len(streams) == len({seed for seed, _ in streams}) else set()
    # A named point may stand for other settings in another study.
    at_names = [
        [_shared_settings([run for run in study if run.entry.point.get(NAMED_POINT) == name]) for study in studies]
        for name in dict.fromkeys(name for index in indexes for name in index.varied.get(NAMED_POINT, ()))
    ]
    for key, alike in product(_DEFAULTS, [shared, *at_names]):
        values = [own[key] for own in alike if key in own]
        if key not in tuned | moved and any(value != values[0] for value in values):
            keys[key] = None
    return list(keys)


def _points(
    run: _Placed, keys: Sequence[str], shared: Mapping[str, Any], indexes: Sequence[StudyIndex]
) -> list[dict[str, Any]]:
    """A run without the part whose setting is varied stands at each of its values, as it would in one study."""
    known = {**shared, **run.config, **run.entry.point}
    values = [
        [known[key]]
        if key in known
        else [value for index in indexes for value in index.varied.get(key, ())]
        if "." in key
        else ["unnamed" if key == NAMED_POINT else None]
        for key in keys
    ]
    return [dict(zip(keys, point, strict=True)) for point in product(*values)]


def _mixes_streams(placed: Sequence[tuple[int, _Placed, dict[str, Any]]]) -> bool:
    """Whether runs of two studies would be paired though their clients hold different samples."""
    streams: dict[str, dict[int, set[str]]] = {}
    for number, run, point in placed:
        if run.identity:
            pair = _text([point, run.entry.seed, run.entry.fold, run.source])
            streams.setdefault(pair, {}).setdefault(number, set()).add(run.identity["stream_digest"])
    return any(not set.intersection(*by_study.values()) for by_study in streams.values())


def _labels(placed: Sequence[tuple[int, _Placed, dict[str, Any]]], keys: Sequence[str]) -> dict[tuple[int, str], str]:
    """An arm is given its study's number if an earlier study has something else under its label."""
    firsts: dict[str, tuple[int, _Placed]] = {}
    labels = {(number, run.entry.arm): run.entry.arm for number, run, _ in placed}
    for number, run, point in placed:
        if run.config:
            owner, first = firsts.setdefault(_text([run.entry.arm, point]), (number, run))
            if owner != number and not _same_method(first, run, keys):
                labels[number, run.entry.arm] = f"{run.entry.arm} (study {number + 1})"
    return labels


def _same_method(first: _Placed, second: _Placed, varied: Sequence[str]) -> bool:
    unimportant = {"format", "seed", "fold", "eval_every", *varied, *_FILES, *_READING, *EXECUTION_KEYS}
    keys = (first.config.keys() & second.config.keys()) - unimportant
    same_code = first.identity.get("code_digest") == second.identity.get("code_digest")
    return same_code and all(first.config[key] == second.config[key] for key in keys)
