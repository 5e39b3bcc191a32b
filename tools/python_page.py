"""The page of public Python names. A name becomes public by being listed here."""

import inspect
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import fedley
from fedley.core.settings import Settings

_CONTEXT = (
    "round stage stages reached task_of_class target input_shape device lr optimizer momentum batch_size epochs "
    "local_steps augments memory loss_of rng seed timed"
)
#: Heading → name → its own members. A subclass also has those of its listed base.
PUBLIC = {
    "Running": {"run": "", "compare": "", "stream": "", "describe": "", "load": "", "plan_budget": ""},
    "Results": {
        "Run": "folder ended config summary stream rounds",
        "Results": "folder report",
        "Stream": "clients stages classes tasks orders counts digest indices reserve_indices save",
        "TrainedModel": "target classes module predict export",
        "Description": "findings questions document save",
        "Predictions": "names labels probabilities notes smiles values masks",
    },
    "Errors": dict.fromkeys(("FedleyError", "Refused", "RunFailed", "Diverged"), ""),
    "Writing parts": {
        "Part": "",
        "CachedGenerator": "batch_size draw cache_key",
        "Codec": "feedback encode decode",
        "Asynchronous": "mixes_models buffer_size discount",
        "Context": _CONTEXT,
        "Client": "id size samples task classes old_classes state inbox scratch model received trained_on pull steps "
        "loss frozen recall remembered tasks_of generate synthetic fit train spend note",
        "Server": "model state cohort participation last_round private available durations sizes tasks proxy "
        "beyond_proxy supply ask total note scored",
        "Update": "client size steps loss model pull state proxy beyond_proxy logits note",
        "Reply": "client message size steps weight notes delta duration",
        "State": "",
        "Network": "module parameters split logits features snapshot restore mask names shared padded",
        "Outputs": "logits features",
        "Samples": "labels rows origins counts inputs targets batches",
        "Batch": "inputs labels origins positions",
        "Origin": "REAL SYNTHETIC REPLAYED",
        "testing.check_contract": "",
    },
    "Writing targets": {
        "Target": "outputs scores lower_is_better label_width compares_samples parse loss score_sums "
        "scores_from predict for_loss",
        "LabelColumns": "names event numbers outcomes classes",
    },
    "Flower": {"flower.FedLBW": "weights", "flower.fill": "", "flower.Filled": "real_samples generated"},
}


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "These names of `fedley`, its `__version__`, the [commands](commands.md), the [settings](settings.md) and the "
        "[parts](parts.md) are the public interface.\n"
        "A program that follows the manual keeps working in later releases. It is broken "
        "only where users gain, and the changelog then gives\nthe upgrade step. Everything else may change. What a "
        "release has [stored](files.md) opens whole in every later one."
    )
    yield "`help()` gives more, and [extending.md](extending.md#hooks) lists the members of `Part`."
    for heading, names in PUBLIC.items():
        yield f"## {heading}"
        yield "\n".join(_entry(name, members.split()) for name, members in names.items())


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) ", " ".join(text.split()))[0]


def hook_reference(shown: str) -> Iterator[str]:
    """The hooks that the text `shown` has no row for, and the class attributes of a part."""
    hooks = [
        f"- `{_member(fedley.Part, name)}`: {' '.join(hook.__doc__.splitlines()[0].split())}"
        for name, hook in vars(fedley.Part).items()
        if inspect.isfunction(hook) and hook.__doc__ and name[0] != "_" and f"| `{name}(" not in shown
    ]
    yield "\n".join(hooks)
    yield "Class attributes tell Fedley what to refuse and what to provide. Most are flags to set to `True`."
    attributes = re.findall(r"((?:    #: .*\n)+)    (\w+): ClassVar", inspect.getsource(fedley.Part))
    yield "\n".join(f"- `{name}`: {first_sentence(about.replace('#:', ''))}" for about, name in attributes)


def _entry(name: str, members: list[str]) -> str:
    thing = reduce(getattr, name.split("."), fedley)
    called = not inspect.isclass(thing) or name in ("Run", "flower.FedLBW")
    bases = [f"`{base.__name__}`" for base in getattr(thing, "__mro__", ())[1:] if _is_public(base)]
    head = f"- **`{name}{_arguments(thing) if called else ''}`**{''.join(f', a {base}' for base in bases[:1])}."
    about = first_sentence(thing.__doc__)
    listed = ", ".join(f"`{_member(thing, member)}`" for member in members)
    return f"{head} {about}" + (f"\n  {listed}" if members else "")


def _is_public(base: type) -> bool:
    return base.__name__ in fedley.__all__ or base is list


def _member(kind: type, name: str) -> str:
    if inspect.isfunction(method := getattr(kind, name, None)):
        return name + _arguments(method)
    own = "".join(inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith("fedley"))
    if not (hasattr(kind, name) or re.search(rf"self\.{name}\b.* = |^    {name}: ", own, re.M)):
        raise AttributeError(f"{kind.__name__} has lost its promised member {name}.")
    return name


def _arguments(function: Any) -> str:
    def plain(each: inspect.Parameter) -> inspect.Parameter:
        return each.replace(annotation=each.empty)

    given = inspect.signature(function).parameters
    hidden = {"self", *(Settings.model_fields if "config" in given else ())}
    parameters = [plain(each) for each in given.values() if each.name not in hidden]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
