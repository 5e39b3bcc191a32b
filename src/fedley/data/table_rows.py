"""From a table to rows: each column's role and kind, the labels, and the inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedley.core.data_settings import NONE, DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import labels
from fedley.data.evidence import MOST_COLUMNS, Evidence, Floats, label_values, sample_of, standardised
from fedley.data.identifiers import FILE_NAME, MANY_VALUES
from fedley.data.inputs import require_kind, with_conversations, with_pictures, with_texts
from fedley.data.mismatches import label_questions_of
from fedley.data.picture_groups import grouped_by_file_name
from fedley.data.questions import Question, flag, require_answers
from fedley.data.rows import Rows
from fedley.data.schema import Column, Role, Schema
from fedley.data.split import latest_fifth
from fedley.data.stacking import CombinedTable, smiles_column
from fedley.data.tables.cells import Cells, listed
from fedley.data.tables.conversations import holds_messages, prompt_columns, read_conversations
from fedley.data.tables.groups import find_group, read_groups, time_questions
from fedley.data.tables.kinds import DATES, FREE_TEXT, NO_NAME, ROW_NUMBERS, ColumnJudge, holds_numbers
from fedley.data.tables.label_columns import Labels
from fedley.data.tables.numbers import is_text
from fedley.data.tables.picture_column import find_picture_column, paths_in, pictures_in
from fedley.data.tables.table import is_numeric
from fedley.data.tables.text_columns import read_texts, text_columns
from fedley.data.tables.words import holds_free_text
from fedley.targets import Generation

#: As the setting `time_column`, it says that the file's own order is that of time.
ROW_ORDER = "row"


def table_rows(name: str, read: CombinedTable, settings: DataSettings, agreed: Schema | None = None) -> Rows:
    """Given a schema that sites have `agreed` on, nothing is inferred."""
    return _Reading(name, read, settings, agreed).rows()


class _Reading:
    def __init__(self, name: str, read: CombinedTable, settings: DataSettings, agreed: Schema | None) -> None:
        self._name, self._read, self._settings, self._agreed = name, read, settings, agreed
        self._table = table = read.table
        self._cells = Cells(table, names_in(settings.missing), read.mark)
        self._numeric = listed(table, settings.numeric_columns, "--numeric-columns")
        self._categorical = listed(table, settings.categorical_columns, "--categorical-columns")
        self._notes, self._questions = [*read.notes, *table.notes], list(read.questions)
        self._columns = self._named_columns()
        self._generates = settings.target == Generation.name or holds_messages(table, read.label[0])

    def rows(self) -> Rows:
        settings, table = self._settings, self._table
        kind = self._find_inputs()
        rows = self._labelled()
        if self._agreed:
            self._take_over(self._agreed)
        else:
            self._judge(rows, kind == "table")
            self._questions += label_questions_of(rows, settings)
        require_answers(self._questions)

        schema = Schema(
            inputs=kind,
            target=self._target,
            columns=tuple(self._columns[name] for name in table.columns),
            text_columns=tuple(self._text_columns),
            has_header=table.has_header,
            sheet=settings.sheet,
            delimiter=table.delimiter,
            missing=self._cells.missing,
        )
        kept = np.asarray(rows.places)
        rows = self._grouped(replace(rows, schema=schema, notes=(*schema.describe(), *self._notes)))
        inputs = schema.named("input")
        if kind == "molecules":
            from fedley.data.molecules.dataset import with_molecules

            return with_molecules(rows, table, inputs[0], settings)
        if schema.generates:
            return with_conversations(rows, read_conversations(table, self._text_columns, self._read.label[0])[kept])
        if kind == "text":
            return with_texts(rows, np.array(read_texts(table, self._text_columns), object)[kept])
        if kind == "image":
            rows = with_pictures(rows, pictures_in(table, inputs[0], kept.tolist()), settings)
            paths = paths_in(table, inputs[0], rows.places)
            may_group = paths and not rows.groups and settings.group_column != NONE
            return grouped_by_file_name(rows, paths, settings.group_column) if may_group else rows
        free_text = [x.name for x in schema.columns if x.reason == FREE_TEXT and holds_free_text(table, x.name)]
        self._require_features(schema, free_text)
        if free_text:
            rows = rows.noting(f"To learn from the text instead, give {flag('text-column', ','.join(free_text))}.")
        features = self._cells.features(schema.features)
        rows = replace(rows, inputs=features if len(kept) == len(table) else features[kept])
        rows = replace(rows, schema=schema.but(decimal_mark=self._cells.reader.mark))
        return rows.noting(*dict.fromkeys(self._cells.reader.notes + self._cells.notes))

    def _named_columns(self) -> dict[str, Column]:
        """Those whose role a setting gives."""
        settings, table = self._settings, self._table
        ignored = [found for name in self._read.ignored if (found := table.find(name))]
        columns = {name: Column(name=name, role="unused", reason="ignored") for name in ignored}
        columns |= {name: Column(name=name, role="unused", reason=why) for name, why in self._read.unused.items()}
        columns |= {name: Column(name=name, role="label") for name in self._read.label}
        roles: dict[Role, str] = {
            "event": "event",
            "group": "group",
            "time": "time",
            "domain": "domain",
            "site": "client",
        }
        self._named: dict[Role, str] = {}
        for role, key in roles.items():
            given = getattr(settings, f"{key}_column")
            special = {"group": FILE_NAME, "time": ROW_ORDER}.get(role)
            if given is None or (special and (given == NONE or (given == special and not self._is_plain(given)))):
                continue
            name = self._named[role] = table.require(given, f"--{key}-column")
            if name in self._read.label:
                raise Refused(f"{name!r} is both the label and the {key} column. Name two different columns.")
            columns[name] = Column(name=name, role=role)
        return columns

    def _is_plain(self, name: str) -> bool:
        found = self._table.find(name)
        return found is not None and not find_picture_column(self._table, [found])

    @property
    def _free(self) -> list[str]:
        return [name for name in self._table.columns if name not in self._columns]

    def _find_inputs(self) -> Any:
        """The kind of the inputs. Unless they are the table's own columns, their column is noted too."""
        settings, table = self._settings, self._table
        self._text_columns = text_columns(table, self._free, settings)
        if self._generates:
            self._text_columns = self._text_columns or prompt_columns(table, self._free, self._read.label[0])
            self._columns |= {name: Column(name=name, role="input", kind="text") for name in self._text_columns}
            return "text"
        found: dict[Any, Sequence[str | None]] = {
            ("text", "text"): self._text_columns,
            ("molecules", "smiles"): [smiles_column(table, settings)],
            ("image", "picture"): [find_picture_column(table, self._free)],
        }
        for (inputs, kind), names in found.items():
            if any(names):
                self._columns |= {name: Column(name=name, role="input", kind=kind) for name in names if name}
                if inputs != "molecules":
                    require_kind(self._name, settings.inputs, inputs)
                return inputs
        require_kind(self._name, settings.inputs, "features")
        return "table"

    @cached_property
    def _sampled(self) -> np.ndarray:
        return sample_of(np.flatnonzero(~self._read.is_test))

    @cached_property
    def _numbers(self) -> tuple[list[str], Floats]:
        """Some columns of numbers from all over the table, and their values in the sampled rows."""
        free = [] if self._agreed else sorted(name for name in self._free if not NO_NAME.fullmatch(name))
        names = [name for name in free if holds_numbers(self._cells, name)]
        names = names[:: -(-len(names) // MOST_COLUMNS) or 1]
        values = np.array([self._cells.numbers(name).values[self._sampled] for name in names])
        return names, standardised(values.reshape(len(names), len(self._sampled)).T)

    def _labelled(self) -> Rows:
        """The rows that have a label, and a site, a domain and a time if there are such. They have no inputs yet."""
        settings, read, cells, table = self._settings, self._read, self._cells, self._table
        coded, present = {"site": read.sites, "domain": None}, {}
        for role in ("site", "domain"):
            if name := self._named.get(role):
                words = cells.words(name)
                present[role] = np.array([text not in ("", "#N/A") for text in words.texts])[words.codes]
                # Rows without one are left out below, and must not make numbers sort as words.
                some = words.texts[words.codes[present[role].argmax()]]
                coded[role] = labels.from_values(some if x in ("", "#N/A") else x for x in words.texts).take(
                    words.codes
                )
                self._notes += words.notes
        times = np.arange(len(table), dtype=np.float64) if settings.time_column == ROW_ORDER else None
        if name := self._named.get("time"):
            present["time"] = ~np.isnan(times := cells.times(name))

        origins = read.files if "site" not in present or not coded["site"] else coded["site"].codes
        reader = Labels(cells, read.label, self._named.get("event"), settings, self._sampled, self._numbers[1], origins)
        if not (self._agreed or self._generates):
            reader.ask_of_gap_codes(self._numeric)
        self._target = self._agreed.target if self._agreed else read.target or settings.target
        self._target = reader.choose() if self._target == "auto" else self._target
        if self._target == "multilabel" and settings.label:  # so that their order has no effect
            reader.names = sorted(read.label)
        target, values = reader.read(self._target)
        self._notes += reader.notes
        self._questions += reader.questions

        complete = np.ones(len(table), bool) if read.used is None else read.used.copy()
        for what, has in ({"label": target.labelled(values)} | present).items():
            lacking = complete & ~has
            complete &= has
            if not complete.any():
                require_answers(self._questions)
                raise Refused(f"No row of {table.name} has a {what}. Check that its column is the right one.")
            if lacking.any():
                first = table.place(int(lacking.argmax()))
                self._notes.append(f"Left out {counted(int(lacking.sum()), 'row')} with no {what}, from {first} on.")
        places = np.arange(len(table))
        rows = Rows(self._name, Schema(inputs="table"), places, target, values, read.is_test, places, times=times)
        rows = replace(rows, sites=coded["site"], domains=coded["domain"], apart=read.sites is not None)
        return replace(rows, shared_test=read.shared_test, contents=read.contents).only(np.flatnonzero(complete))

    def _take_over(self, agreed: Schema) -> None:
        for column in agreed.columns:
            if column.role in ("input", "group"):
                name = self._table.require(column.name, "the run")
                self._columns[name] = column.but(name=name)
                self._named |= {"group": name} if column.role == "group" else {}
        self._columns |= {name: Column(name=name, role="unused") for name in self._free}

    def _judge(self, rows: Rows, are_inputs: bool) -> None:
        """Find what each other column is, whose row it is, and whether the rows are in order of time."""
        settings, cells, names = self._settings, self._cells, self._numbers[0]
        at = np.flatnonzero(np.isin(self._sampled, rows.places))
        own = rows.places.searchsorted(self._sampled[at])
        known, classes = label_values(rows.target, rows.labels[own])
        sampled, numbers = self._sampled[at], self._numbers[1][at]
        evidence = Evidence(sampled, numbers, known, rows.site_codes[own], classes, names, self._few_valued(sampled))
        parts = self._read.is_test.astype(np.int64)
        parts[rows.places] += 2 * rows.site_codes

        judged = {name: ColumnJudge(cells, evidence, name, parts) for name in self._free}
        found = {name: each.judge(self._numeric, self._categorical, are_inputs) for name, each in judged.items()}
        splitting, are_persons = not self._read.is_test.any(), "group" in self._named
        if "group" not in self._named:
            # Ignoring a column does not make its rows any less alike, but giving its kind does.
            ignored = [Column(name=name, role="unused") for name in map(self._table.find, self._read.ignored) if name]
            open_ = [each for each in found.values() if each.name not in (*self._numeric, *self._categorical)]
            open_ = [each for each in open_ if not judged[each.name].has_mixed_forms]
            open_ += [each for each in ignored if self._columns[each.name].role == "unused"]
            group, questions = find_group(cells, open_, evidence, parts, splitting)
            are_persons = bool(group or questions)
            if settings.group_column is None:
                # A description goes on, and must not take one person's rows for many persons.
                self._questions += questions
            elif questions:
                group = None
            if group and settings.group_column in (None, FILE_NAME):
                self._named["group"], found[group] = group, Column(name=group, role="group")
            elif group:
                found[group] = Column(name=group, role="unused", reason="ids")
                self._notes.append(f"Rows are not grouped by {group}, so one value's rows can be on both sides.")
            if group and not questions:
                judged.pop(group, None)
        counters = [each.name for each in found.values() if each.reason == ROW_NUMBERS]
        if not any(each.role == "input" for each in found.values()):  # then they cannot be beside the point
            found |= {name: Column(name=name, role="input", kind="number") for name in counters}
        self._questions += [question for each in judged.values() for question in each.questions]
        self._columns |= found
        if splitting and settings.time_column is None and not are_persons:
            self._ask_of_time(evidence, [each.name for each in found.values() if each.reason == DATES])

    def _few_valued(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The codes, in these rows, of the columns whose values each fill many rows."""
        found: dict[str, np.ndarray] = {}
        for name in self._free[:MOST_COLUMNS]:
            cells = self._table.columns[name]
            if is_text(cells.type) or is_numeric(cells.type):
                codes = cells.take(rows).combine_chunks().dictionary_encode("encode").indices.to_numpy()
                if 0 < codes.max(initial=0) < max(MANY_VALUES, len(rows) / 50):
                    found[name] = codes.astype(np.int64)
        return found

    def _ask_of_time(self, evidence: Evidence, dates: Sequence[str]) -> None:
        ordering = (name for name in dates for times in self._cells.time_readings(name) if evidence.is_series(times))
        if not ((name := next(ordering, None)) or evidence.is_series(None)):
            return
        name = name or next(iter(dates), None)
        self._questions.append(
            Question(
                f"In {f'order of {name!r}' if name else 'the order of the file'}, each row's label and inputs are much "
                "like the last row's, so a random split would test on rows that were as good as seen",
                f"To test on the latest fifth, give {flag('time-column', name or ROW_ORDER)}. To split at random all "
                "the same, give --time-column none."
                + " If they are one person's rows, give --group-column."
                * (not name),
                self._cells.sample(name) if name else (),
            )
        )

    def _grouped(self, rows: Rows) -> Rows:
        if not (name := self._named.get("group")):
            return rows
        words = self._cells.words(name)
        groups = read_groups(replace(words, codes=words.codes[rows.places]))
        notes = [f"Groups: the rows of each of the {len(groups.names):,} values of {name} stay together."]
        if self._settings.group_column is None:
            if rows.times is not None and not (self._agreed or rows.is_test.any()):
                require_answers(time_questions(name, groups.codes, latest_fifth(rows.times, rows.site_codes)))
            notes[0] += " It looks like a repeated identifier, and is no feature; --group-column none turns this off."
        if alone := groups.names.count(""):
            notes.append(f"Rows with no {name}, each of which counts as a value of its own: {alone:,}.")
        return replace(rows, groups=groups, group_column=name).noting(*notes)

    def _require_features(self, schema: Schema, texts: Sequence[str]) -> None:
        if schema.features:
            return
        if texts:
            raise Refused(
                f"All that {self._table.name} has to learn from is free text, in {some_of(texts)}. To learn from that, "
                f"give {flag('text-column', ','.join(texts))}."
            )
        raise Refused(
            f"{self._table.name} has no column to learn from. {schema.describe()[-1]} Add columns of numbers or "
            "categories, or name some in --numeric-columns or --categorical-columns."
        )
