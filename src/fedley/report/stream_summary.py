"""How a stream spreads the samples over clients and tasks, in words and tables."""

from collections.abc import Mapping
from functools import cached_property
from statistics import median
from typing import Any

from fedley.core.errors import some_of
from fedley.core.text import counted
from fedley.records import migrations
from fedley.report.formatting import decimals, one_line, percent, settings_text
from fedley.report.table import ReportTable
from fedley.targets import TARGETS, Target

_GROUPS = {
    "generation": "A sample’s class is a range of its answer’s length.",
    "segmentation": "A picture’s class is its mask’s largest beside the background, or a range of that one’s share.",
}


class StreamSummary:
    """A reading of a stream.json document."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.document = document = migrations.stream_document(document)
        self.classes: list[str] = document["classes"]
        self.tasks: list[list[int]] = document["tasks"]
        self.orders: list[list[int]] = document["orders"]
        self.counts: list[list[int]] = document["counts"]
        self.sites: list[str] | None = document.get("sites")
        self.domains: list[str] = document.get("domains") or []
        self.domain_counts: list[list[int]] = document.get("domain_counts") or []
        self.settings: dict[str, Any] = document.get("settings") or {}
        #: The domains, if tasks are made of them.
        self.task_domains = [] if self.settings.get("skew") == "domain" else self.domains
        self.target: str = document["target"]
        has_assays = document.get("molecules") and self.target == "multilabel"
        #: The words for one of several labels, and for a sample.
        self.output, self.sample = ("assay", "molecule") if has_assays else ("label", "sample")
        #: What samples are partitioned by.
        by_ranges = self.target not in TARGETS or TARGETS[self.target].classes_of is Target.classes_of
        self.group, self.groups = ("range", "ranges") if by_ranges else ("class", "classes")
        self.note_on_groups = (
            "Samples are partitioned by ranges of the label, which hold about equally many." * by_ranges
        )
        if document.get("assays"):
            self.note_on_groups = f"A {self.sample}’s class is the rarest {self.output} in which it is positive."
        self.note_on_groups = _GROUPS.get(self.target, self.note_on_groups)
        self.stages = len(self.orders[0])

    def client_name(self, client: int) -> str:
        return self.sites[client] if self.sites else str(client)

    def task_name(self, task: int) -> str:
        """Its number, and its domain if it is just one."""
        alone = self.task_domains and len(self.tasks[task]) == 1
        return f"{task}: {self.domains[self.tasks[task][0]]}" if alone else str(task)

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(row) for row in self.counts]

    @cached_property
    def task_counts(self) -> list[list[int]]:
        """Task × client."""
        rows = self.domain_counts if self.task_domains else self.counts
        return [[sum(map(row.__getitem__, task)) for row in rows] for task in self.tasks]

    @property
    def partitions(self) -> list[tuple[str, str, dict[int, str], list[list[int]]]]:
        """For classes and any domains: the word, its plural, the names in the order of their tasks, and the counts."""
        in_tasks = [member for task in self.tasks for member in task]
        order = in_tasks if len(self.tasks) > 1 and not self.task_domains else range(len(self.classes))
        found = [(self.group, self.groups, {at: self.classes[at] for at in order}, self.counts)]
        return found + [("domain", "domains", dict(enumerate(self.domains)), self.domain_counts)] * bool(self.domains)

    @property
    def shape(self) -> str:
        pieces = [
            counted(len(self.counts), "site" if self.sites else "client"),
            counted(self.document["assays"], self.output)
            if self.document.get("assays")
            else self.target  # whose classes only deal the samples out
            if self.target in _GROUPS
            else counted(len(self.classes), self.group, self.groups) + " of the label" * (self.group == "range"),
            *([counted(len(self.domains), "domain")] if self.domains else []),
            counted(len(self.tasks), "task"),
        ]
        return ", ".join(pieces) + (f" recurring over {self.stages:,} stages" if self.stages > len(self.tasks) else "")

    def overview(self) -> ReportTable:
        empty = [self.client_name(client) for client, size in enumerate(self.sizes) if not size]
        held = [len(row) - row.count(0) for row, size in zip(self.counts, self.sizes, strict=True) if size]
        reserve, name = sum(self.document.get("reserve") or ()), self.document.get("name")
        rows = [
            ("Released as", f"{name}, a HERO-style stream" if name else ""),
            ("Built from", settings_text(self._settings_used())),
            ("Sites", some_of(self.sites or (), 20)),
            ("Samples", f"{sum(self.sizes):,} with clients, {reserve:,} in the server’s reserve"),
            ("Samples a client", _range([size for size in self.sizes if size])),
            ("Samples a domain", _range([sum(column) for column in zip(*self.domain_counts, strict=True)])),
            (f"{self.groups.title()} a client", _range(held)),
            ("Empty clients", f"{len(empty):,} (namely {some_of(empty)})" if empty else "none"),
        ]
        if len(self.tasks) > 1:
            idle, cells = sum(row.count(0) for row in self.task_counts), len(self.counts) * len(self.tasks)
            consequence = "; the client sits that stage out" if idle else ""
            rows.append(("Empty client tasks", f"{idle:,} of {cells:,}{consequence}"))
        if (distance := self.document.get("order_distance")) is not None:
            when = " when first met" if self.stages > len(self.tasks) else ""
            rows.append(
                ("Order distance", f"{percent(distance)} of task pairs are reversed{when}; random orders give 50%")
            )
        rows.append(("Stream digest", self.document["digest"]))
        return ReportTable((), [(name, value) for name, value in rows if value])

    def task_table(self, most_members: int) -> ReportTable:
        names, title = (self.domains, "Domains") if self.task_domains else (self.classes, self.groups.title())
        rows = [
            [str(task), f"{sum(self.task_counts[task]):,}", some_of((names[at] for at in members), most_members)]
            for task, members in enumerate(self.tasks)
        ]
        return ReportTable(["Task", "Samples", title], rows, numeric=(1,))

    def domain_tables(self) -> list[ReportTable]:
        """The scaffold domains' sizes, and how far they differ, if there are such."""
        if not (facts := self.document.get("domain_facts")):
            return []
        rows = [
            [
                name,
                *(f"{fact[key]:,}" for key in ("train", "test", "scaffolds")),
                decimals(fact["atoms"]),
                percent(fact.get("positive_rate")),
                *(decimals(fact[key], 2) for key in ("similarity_within", "similarity_between")),
                one_line(fact["commonest"], 40) or "no ring",
            ]
            for name, fact in zip(self.domains, facts, strict=True)
        ]
        header = ["Domain", "Train", "Test", "Scaffolds", "Atoms", "Positive", "Within", "Between", "Commonest"]
        caption = (
            "Within and Between are the mean Tanimoto similarity of a domain’s molecules to each other, and to those "
            "of the other domains. The last column is its commonest scaffold."
        )
        return [ReportTable(header, rows, caption, range(1, 8))]

    def _settings_used(self) -> dict[str, Any]:
        unused = {"clients", "alpha", "min_samples"} if self.sites else set()
        if len(self.tasks) == 1:
            unused |= {"tasks", "rho"}
        if self.settings.get("skew") == "label":
            unused.add("skew")
        return {key: value for key, value in self.settings.items() if key not in unused and value is not None}


def _range(values: list[int]) -> str:
    if not values:
        return ""
    if min(values) == max(values):
        return f"{values[0]:,}"
    return f"{min(values):,} to {max(values):,}, median " + f"{median(values):,.1f}".removesuffix(".0")
