"""A method: parts that have been checked to fit together."""

import difflib
import inspect
import re
from collections.abc import Sequence
from itertools import pairwise, permutations
from typing import TypeVar

from fedley.core.errors import Refused, unknown_name
from fedley.parts.asynchronous import Asynchronous
from fedley.parts.codec import Codec
from fedley.parts.local_mechanism import LocalMechanism
from fedley.parts.mechanism import Mechanism
from fedley.parts.part import ASSUMPTIONS, EXCHANGE_HOOKS, HOOKS, PHASES, ROLES, STEP_HOOKS, TRAINING_HOOKS, Part

Kind = TypeVar("Kind")

#: The hooks that never run once another part holds a role.
VOIDED_BY = {
    "combine": ("weighting",),
    "round": ("weighting", "combine", "update", "before_scoring", "scored_model", *EXCHANGE_HOOKS),
}
_MAY_EXCHANGE = (
    *("report", "receive", "send", "round", "select"),
    *("begin_stage", "begin_round", "end_round", "end_stage"),
)


class Method:
    def __init__(self, parts: Sequence[Part], generator: Part | None = None, ingredients: Sequence[Part] = ()) -> None:
        self.name = "+".join(part.name for part in parts)
        self.parts = tuple(sorted([*parts, *ingredients, *filter(None, [generator])], key=lambda part: part.name))
        self._holders = {hook: [part for part in self.parts if part.holds(hook)] for hook in HOOKS}
        #: The names of the parts that act at every local step.
        self.step_parts = [part.name for hook in (*STEP_HOOKS, "local_passes") for part in self._holders[hook]]
        #: Whether any hook runs on a client before it trains.
        self.prepares = any(self._holders[hook] for hook in TRAINING_HOOKS if hook not in STEP_HOOKS)
        # The server's step says where the model stands, which other parts may then average or refit.
        self._holders["scored_model"].sort(key=lambda part: not part.holds("update"))
        self.pools = any(part.pools for part in self.parts)
        for part in self.parts:
            _check_part(part)
        #: The part that gives differential privacy on the clients, the one that does on the server, and either.
        self.local_mechanism, self.mechanism = self._of_kind(LocalMechanism), self._of_kind(Mechanism)
        self.private = self.local_mechanism or self.mechanism
        self.step_parts += [self.local_mechanism.name] if self.local_mechanism else []
        by_phase = sorted(self.parts, key=lambda part: (None, *PHASES).index(part.upload_phase))
        self.uploaders = [part for part in by_phase if part.holds("upload") or part.holds("upload_buffers")]
        self.codecs = [part for part in by_phase if isinstance(part, Codec)]
        self.receives_deltas = any(part.receives_deltas for part in self.parts)
        self.alters_updates = bool(self.uploaders or self.codecs)
        #: Whether each client's model has weights of its own.
        self.personal_weights = bool(self.using("local_tensors") or self.using("before_scoring"))
        predicts_personally = any(part.personal for part in self.using("predictor"))
        self.personal = self.personal_weights or predicts_personally
        #: Whether the server can predict without any client's state.
        self.has_global_model = not (self.using("local_tensors") or predicts_personally)
        #: Whether its rounds train the model by local steps.
        self.fits = all(part.fits for part in self.using("round"))
        #: Whether anything but the model may travel. A part can ask clients from any hook on the server.
        self.exchanges = bool(self.using_any(*_MAY_EXCHANGE))
        self.counts_updates_equally = any(part.counts_updates_equally for part in self.parts)
        self.asynchronous = self._of_kind(Asynchronous)
        self._check_fit()
        self._check_codecs()

    def using(self, hook: str) -> list[Part]:
        return self._holders[hook]

    def using_any(self, *hooks: str) -> list[Part]:
        return [part for hook in hooks for part in self._holders[hook]]

    def holder(self, role: str) -> Part | None:
        return next(iter(self._holders[role]), None)

    def part(self, name: str) -> Part:
        return next(part for part in self.parts if part.name == name)

    def assumptions(self) -> dict[str, str]:
        declared: dict[str, list[str]] = {}
        for part in self.parts:
            for key, sentence in part.assumptions().items():
                declared.setdefault(key, []).append(sentence)
            if revealed := part.reveals():
                declared.setdefault("reveals", []).append(f"{part.name} sends {revealed}.")
        return {key: " ".join(declared[key]) for key in (*ASSUMPTIONS, "reveals") if key in declared}

    def _of_kind(self, kind: type[Kind]) -> Kind | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def _check_fit(self) -> None:
        for first, second in pairwise(self.parts):
            if first.name == second.name:
                raise Refused(f"The method has {first.name} twice. Keep one.")
        for part, other in permutations(self.parts, 2):
            if refusal := part._refusal_beside(other):
                raise Refused(refusal)
        if self.pools and len(self.parts) > 1:
            pooler, other, *_ = sorted(self.parts, key=lambda part: not part.pools)
            raise Refused(f"{pooler.name} has no clients for {other.name} to work on. Keep one of them.")
        for role in ROLES:
            if len(holders := self.using(role)) > 1:
                raise Refused(
                    f"{holders[0].name} and {holders[1].name} both hold the role {role!r}, which only one part "
                    "of a method can. Keep one of them."
                )
        if (holder := self.holder("round")) and holder.personal:
            for hook in ("proximal", "correction", "penalty", "gradients"):
                for other in filter(lambda part: part is not holder, self.using(hook)):
                    raise Refused(
                        f"{holder.name} has no global model, which {other.name}'s {hook!r} relies on. Keep one of them."
                    )
        if holder := self.holder("round"):
            for other in filter(lambda part: part.counts_updates_equally, self.parts):
                raise Refused(f"{holder.name} averages no updates, and {other.name} relies on that. Keep one of them.")
        if (holder := self.holder("combine")) and holder.scores_models and (others := self.using("rescale")):
            raise Refused(
                f"{holder.name} needs the models as they were trained, and {others[0].name} rescales them. Keep one."
            )
        for role, voided in VOIDED_BY.items():
            if (holder := self.holder(role)) is None:
                continue
            for hook in voided + (TRAINING_HOOKS if role == "round" and not holder.fits else ()):
                if others := self.using(hook):
                    raise Refused(
                        f"{holder.name} holds the role {role!r}, so {others[0].name}'s {hook!r} would have no "
                        "effect. Keep one of them."
                    )

    def _check_codecs(self) -> None:
        for first, second in pairwise(self.codecs):
            if first.upload_phase == second.upload_phase:
                raise Refused(f"{first.name} and {second.name} both {first.upload_phase} the update. Keep one of them.")
        if carrier := next((codec for codec in self.codecs if codec.feedback), None):
            for reason in filter(None, (codec._why_no_feedback() for codec in self.codecs)):
                raise Refused(f"Error feedback would diverge. {reason}, or set {carrier.name}.feedback=false.")
        if self.codecs and (holder := self.holder("round")):
            raise Refused(f"{holder.name}'s clients send no update for {self.codecs[0].name} to compress. Keep one.")


def _check_part(part: Part) -> None:
    if part.upload_phase not in (None, *PHASES):
        raise unknown_name("upload_phase", str(part.upload_phase), PHASES, f" in {part.name}")
    if not re.fullmatch(r"[a-z][a-z0-9-]*", part.name):
        raise Refused(
            f"A part cannot be called {part.name!r}. Give its class a `name` of lower-case letters, digits and dashes."
        )
    if part.holds("task_predictor") and not part.holds("predictor"):
        raise Refused(f"{part.name} has a task_predictor but no predictor. Add one, for scores without task ids.")
    for hook in (*HOOKS, "reveals", "assumptions"):
        due = [*inspect.signature(getattr(Part, hook)).parameters][1:]
        try:
            inspect.signature(getattr(part, hook)).bind(*due)
        except TypeError:
            raise Refused(
                f"In {part.name}, {hook} does not fit the hook {hook}({', '.join(due)}). If it is a helper, start its "
                "name with an underscore."
            ) from None
    for key in part.assumptions():
        if key not in ASSUMPTIONS:
            raise unknown_name("assumption", key, ASSUMPTIONS, f" in {part.name}")
    for attribute, value in vars(type(part)).items():
        if callable(value) and not attribute.startswith("_") and not hasattr(Part, attribute):
            for hook in difflib.get_close_matches(attribute, HOOKS, n=1, cutoff=0.87):
                if not part.holds(hook):
                    raise Refused(
                        f"{part.name} defines {attribute!r}, which is not a hook. Did you mean {hook!r}? If it is a "
                        "helper, start its name with an underscore."
                    )
