"""The registry of parts. Each paper has a file of its own, imported only when it is used."""

from typing import TYPE_CHECKING

from fedley.core.errors import Refused, unknown_name
from fedley.core.imports import import_object, plugins, reference_to
from fedley.methods.generators import GENERATORS

if TYPE_CHECKING:
    from fedley.parts.part import Part

METHODS = {
    "analytic": "fedley.methods.analytic:Analytic",
    "by-size": "fedley.methods.fedeas:BySize",
    "central": "fedley.methods.central:Central",
    "derpp": "fedley.methods.derpp:DERPP",
    "ditto": "fedley.methods.ditto:Ditto",
    "dp": "fedley.methods.dp:DP",
    "dp-sgd": "fedley.methods.dp_sgd:DPSGD",
    "ema": "fedley.methods.ema:EMA",
    "equal": "fedley.methods.equal:Equal",
    "equal-steps": "fedley.methods.fedeas:EqualSteps",
    "ewc": "fedley.methods.ewc:EWC",
    "fedacg": "fedley.methods.fedacg:FedACG",
    "fedadam": "fedley.methods.fedadam:FedAdam",
    "fedasync": "fedley.methods.fedasync:FedAsync",
    "fedavg": "fedley.methods.fedavg:FedAvg",
    "fedavgm": "fedley.methods.fedavgm:FedAvgM",
    "fedbn": "fedley.methods.fedbn:FedBN",
    "fedbuff": "fedley.methods.fedbuff:FedBuff",
    "fedcbdr": "fedley.methods.fedcbdr:FedCBDR",
    "feddkw": "fedley.methods.feddkw:FedDkw",
    "feddyn": "fedley.methods.feddyn:FedDyn",
    "fedeas": "fedley.methods.fedeas:FedEAS",
    "fedeas-linear": "fedley.methods.fedeas:LinearSize",
    "fedeas-no-entropy": "fedley.methods.fedeas:NoEntropy",
    "fedex-lora": "fedley.methods.fedex_lora:FedExLoRA",
    "fedlaw": "fedley.methods.fedlaw:FedLAW",
    "fedlbw": "fedley.methods.fedlbw:FedLBWPart",
    "fedlc": "fedley.methods.fedlc:FedLC",
    "fednova": "fedley.methods.fednova:FedNova",
    "fedntd": "fedley.methods.fedntd:FedNTD",
    "fedper": "fedley.methods.fedper:FedPer",
    "fedproto": "fedley.methods.fedproto:FedProto",
    "fedprox": "fedley.methods.fedprox:FedProx",
    "fedrep": "fedley.methods.fedrep:FedRep",
    "fedsa-lora": "fedley.methods.fedsa_lora:FedSALoRA",
    "fedsam": "fedley.methods.fedsam:FedSAM",
    "fedws": "fedley.methods.fedws:FedWS",
    "fedyogi": "fedley.methods.fedadam:FedYogi",
    "ffa-lora": "fedley.methods.ffa_lora:FFALoRA",
    "finetune": "fedley.methods.finetune:Finetune",
    "float16": "fedley.methods.float16:Float16",
    "full-balance": "fedley.methods.fedeas:FullBalance",
    "glfc": "fedley.methods.glfc:GLFC",
    "glm": "fedley.methods.glm.part:GLM",
    "icarl": "fedley.methods.icarl:ICaRL",
    "krum": "fedley.methods.krum:Krum",
    "lander": "fedley.methods.lander:LANDER",
    "last-trained": "fedley.methods.last_trained:LastTrained",
    "lga": "fedley.methods.lga:LGA",
    "local": "fedley.methods.local:Local",
    "logit-adjust": "fedley.methods.logit_adjust:LogitAdjust",
    "lwf": "fedley.methods.lwf:LwF",
    "median": "fedley.methods.trimmed_mean:Median",
    "medley": "fedley.methods.medley:Medley",
    "mfcl": "fedley.methods.mfcl:MFCL",
    "missing-only": "fedley.methods.fedeas:MissingOnly",
    "moon": "fedley.methods.moon:Moon",
    "motion": "fedley.methods.motion:Motion",
    "oort": "fedley.methods.oort:Oort",
    "patches": "fedley.methods.patches:Patches",
    "power": "fedley.methods.power:Power",
    "power-of-choice": "fedley.methods.power_of_choice:PowerOfChoice",
    "qsgd": "fedley.methods.qsgd:QSGD",
    "refed-plus": "fedley.methods.refed_plus:ReFedPlus",
    "refit": "fedley.methods.refit:Refit",
    "replay": "fedley.methods.replay:Replay",
    "scaffold": "fedley.methods.scaffold:Scaffold",
    "secure": "fedley.methods.secure:Secure",
    "signsgd": "fedley.methods.signsgd:SignSGD",
    "sliced-glfc": "fedley.methods.sliced:SlicedGLFC",
    "sliced-lwf": "fedley.methods.sliced:SlicedLwF",
    "synthetic-only": "fedley.methods.fedeas:SyntheticOnly",
    "tagfed": "fedley.methods.tagfed:TagFed",
    "target": "fedley.methods.target:TargetPart",
    "topk": "fedley.methods.topk:TopK",
    "trees": "fedley.methods.trees.part:Trees",
    "trimmed-mean": "fedley.methods.trimmed_mean:TrimmedMean",
    "uniform": "fedley.methods.fedeas:Uniform",
}
#: Those with `run_defaults` or `unused_settings`. Only these are imported before the data is read.
WITH_DEFAULTS = ("dp-sgd", "glm", "patches", "trees")


def registered(kind: str) -> dict[str, str]:
    """Name → `module:Class` for each `method` or `generator`."""
    return dict(sorted((plugins(f"{kind}s") | (METHODS if kind == "method" else GENERATORS)).items()))


def name_or_reference(part: object, kind: str) -> str:
    """How `find_part` finds the class of `part` again."""
    reference = reference_to(part)
    return next((name for name, found in registered(kind).items() if found == reference), reference)


def find_part(name: str, kind: str = "method") -> "type[Part]":
    from fedley.parts.part import Part

    reference = name if ":" in name else registered(kind).get(name)
    if reference is None:
        raise unknown_name(kind, name, registered(kind))
    if (plugin := plugins(f"{kind}s").get(name, reference)) != reference:
        raise Refused(f"A plugin takes the built-in name {name!r}. Rename it, or give {plugin} or {reference}.")
    found = import_object(reference)
    if not (isinstance(found, type) and issubclass(found, Part)):
        raise Refused(f"The {kind} {name!r} is not a subclass of fedley.Part. Name a class that is.")
    if ":" not in name and found.name != name:
        raise Refused(f"The plugin {name!r} gives a part called {found.name!r}. Give the two the same name.")
    return found
