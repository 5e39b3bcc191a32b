"""Sharing a study among the jobs of a job array. They never talk, so each works out its own share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fedley.core.errors import Refused
from fedley.studies.conditions import Condition
from fedley.studies.job import Job


@dataclass(frozen=True)
class Shard:
    """Share `number` of `count`, counted from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str | None) -> "Shard | None":
        if text is None:
            return None
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(text))
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise Refused(
                f"shard = {text!r} is not valid: it should be I/N with I from 1 to N, such as 2/8. If your job array "
                "counts from 0, add 1."
            )
        return cls(int(found[1]), int(found[2]))

    def share(self, conditions: Iterable[Condition]) -> set[Job]:
        """Pick this shard's jobs by the grid alone, and not by what is finished, so that it may start at any time."""
        places: dict[Job, int] = {}
        dealt = 0
        for condition in conditions:
            runs = [job for candidate in condition.candidates for job in candidate.runs]
            # A tuned arm stays together, since its runs wait for its trials.
            for group in [[*condition.trials, *runs]] if condition.trials else [[job] for job in runs]:
                place = next((places[job] for job in group if job in places), dealt)
                dealt += place == dealt
                places |= {job: place for job in group if job not in places}
        return {job for job, place in places.items() if place % self.count == self.number - 1}
