"""Applying a finished run to new data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, require_extra, some_of, unknown_name
from fedley.core.validation import validated
from fedley.data import Split
from fedley.data.mask_rows import mask_picture
from fedley.data.new_data import NewData, read_new_data
from fedley.data.tokens import tokenizer_of
from fedley.engine.prediction import output_scores
from fedley.models import ModelFunction, find_model
from fedley.parts.part import Part
from fedley.parts.state import CPU, State, Values
from fedley.records.run import MODEL, Run
from fedley.report.formatting import settings_text
from fedley.report.outcomes import is_study_folder, read_studies
from fedley.runs.fine_tuning import recorded_model
from fedley.runs.model_file import SavedModel, load_model, trial_logits
from fedley.runs.recipe import build_part
from fedley.targets import Target, find_target, given_target
from fedley.training.crops import likeliest_classes
from fedley.training.model_spec import build_model
from fedley.training.network import Network
from fedley.training.samples import SOURCES, Standardiser

#: Far more than devices differ by in float32, as a share of the largest logit.
_ROUNDING = 1e-3
_RUNS_LISTED = 10


@dataclass(frozen=True)
class Predictions:
    """A model's answers on new data, in its order."""

    #: Each sample's row number, from 1, or its file's relative name.
    names: tuple[str, ...]
    #: Each sample's predicted class, by its name in the training data; or the yes-or-no labels that
    #: are more likely positive than not, joined by "; "; or the numbers, as text; or the answer that the
    #: model writes; or the classes in its mask beside the background, joined by "; ".
    labels: tuple[str, ...]
    #: Sample × class, in the order of `TrainedModel.classes`: the softmax of the scores, not calibrated.
    #: For yes-or-no labels, each score's sigmoid. Where numbers are predicted it has no columns.
    probabilities: NDArray[np.float32]
    #: What the reader understood or left out.
    notes: tuple[str, ...]
    #: Each molecule as it was given.
    smiles: tuple[str, ...] | None = None
    #: Each sample's number, or sample × output if there are several: a label in its own units, or a risk score.
    values: NDArray[np.float64] | None = None
    #: For segmentation, each picture's mask at its own size, in the training masks' values or colours.
    masks: tuple[NDArray[Any], ...] | None = None


class TrainedModel:
    """A run's final model, on the CPU, with the run's own preprocessing and label names."""

    def __init__(self, saved: SavedModel, model: ModelFunction, predictor: Part | None) -> None:
        self._saved, self._predictor = saved, predictor
        #: The target's name, such as multiclass.
        self.target: str = saved.target.name
        #: The names of the model's outputs.
        self.classes: tuple[str, ...] = saved.target.outputs
        shape = tuple(saved.header["input_shape"])
        self._standardise = Standardiser(saved.statistics["mean"], saved.statistics["std"], shape, CPU)
        header = saved.header
        tasks, vocabulary = header["task_of_class"], saved.preprocessor.vocabulary
        model = saved.in_its_dtypes(model)
        # The run's seed brings back any random tensor that the state_dict leaves out.
        spec = build_model(
            model,
            shape,
            len(self.classes),
            header["seed"],
            saved.target.has_classes,
            vocabulary,
            per_pixel=saved.target.per_pixel,
        )
        self._network = saved.network(saved.with_its_base(spec))
        if (before := saved.trial_logits) is not None:
            now = trial_logits(self._network)
            if now is None or (now - before).abs().max() > _ROUNDING * before.abs().max():
                raise Refused(
                    "The model's code has changed since the run: with the same weights, it gives other outputs. "
                    "Restore the code, or train again."
                )
        self._trained = np.delete(np.arange(len(tasks)), header.get("untrained", []))

    @property
    def module(self) -> nn.Module:
        """The global model. It takes standardised inputs."""
        return self._network.module

    @property
    def has_probabilities(self) -> bool:
        """Whether predictions come with probabilities."""
        return self._saved.target.values(np.zeros((1, len(self.classes)), np.float32)) is None

    def predict(
        self, data: object, client: int | str | None = None, encoding: str | None = None, max_tokens: int = 256
    ) -> Predictions:
        """`data` is a path, a named data set (its test split), an array, a table or a torch Dataset.

        A run on molecules also takes a list of SMILES, and a run on texts a list of strings.
        `client` is a client's number or a site's name, where models are personal. `encoding` is a text file's.
        For generation, a sample may also be a list of chat messages, and an answer has at most `max_tokens`.
        """
        saved, target, number = self._saved, self._saved.target, self._number_of(client)
        found = read_new_data(data, saved.preprocessor, validated(DataSettings, {"encoding": encoding}).encoding)
        network, state = self._model_of(number, self._network)
        if target.outputs_are_sums:
            return self._answers(found, network.module, max_tokens)
        if target.per_pixel:
            return self._masks(found, network)
        self._network.spec.check_token_ids(found.inputs, "The new data")
        split = Split(found.inputs, np.zeros(len(found.inputs), np.int64), graphs=found.graphs)
        kind = SOURCES[self._network.spec.takes]
        samples = kind(split, self._standardise, target, len(self.classes), False).everything()
        scores = output_scores(network, self._predictor, state, samples).numpy()
        with np.errstate(invalid="ignore"):
            predicted, values = target.predict(scores), target.values(scores)
        if len(broken := np.flatnonzero(~np.isfinite(predicted).all(axis=1))):
            names = some_of(found.names[row] for row in broken.tolist())
            raise Refused(f"The model's scores overflow on {names}. Check the units of those samples.")
        probabilities = predicted if values is None else np.empty((len(scores), 0), np.float32)
        return Predictions(
            tuple(found.names), target.answers(scores), probabilities, tuple(found.notes), found.smiles, values
        )

    def _answers(self, found: NewData, module: Any, most: int) -> Predictions:
        tokenizer = tokenizer_of(self._saved.preprocessor.data)
        chat, room = tokenizer.chat, tokenizer.limit - most
        if not 0 < most < tokenizer.limit:
            raise Refused(
                f"max_tokens = {most}, but the model takes from 1 to {tokenizer.limit - 1:,}. Give one of those."
            )
        prompts = [*map(chat.prompt, found.inputs)]
        answers = module.write([chat.last(prompt, room) for prompt in prompts], chat.stop, most)
        cut = {
            f"Prompts that are cut to their last {room:,} tokens": sum(len(prompt) > room for prompt in prompts),
            f"Answers that are cut at {most:,} tokens, the --max-tokens": sum(x[-1] != chat.stop for x in answers),
        }
        notes = (*found.notes, *(f"{what}: {count:,}." for what, count in cut.items() if count))
        return Predictions(tuple(found.names), tuple(map(chat.text, answers)), np.empty((len(answers), 0), "f4"), notes)

    def _masks(self, found: NewData, network: Network) -> Predictions:
        labels, masks = [], []
        for name, picture, size in zip(found.names, found.inputs, found.sizes, strict=True):
            inputs = self._standardise(torch.tensor(picture))
            likeliest = likeliest_classes(network.logits_of, inputs, self._standardise.shape)
            if likeliest.isnan().any():
                raise Refused(f"The model's scores overflow on {name}. Check the units of that sample.")
            classes = interpolate(likeliest[None, None], size, mode="nearest-exact")[0, 0].byte().numpy()
            labels.append(
                "; ".join(self.classes[each] for each in np.flatnonzero(np.bincount(classes.ravel())) if each)
            )
            masks.append(mask_picture(classes, self.classes))
        none = np.empty((len(masks), 0), np.float32)
        return Predictions(tuple(found.names), tuple(labels), none, tuple(found.notes), masks=tuple(masks))

    def export(self, path: str | Path, client: int | str | None = None) -> list[str]:
        """Write the model as ONNX with its preprocessing inside, and return sentences on its inputs and outputs.

        Nothing is written unless onnxruntime predicts as `predict` does on made-up samples.
        """
        saved, schema, part = self._saved, self._saved.preprocessor.data, self._predictor
        if schema.backbone or schema.inputs in ("text", "molecules"):
            steps = "a backbone" if schema.backbone else "a tokenizer" if schema.inputs == "text" else "RDKit"
            raise Refused(
                f"This run's inputs pass through {steps}, which export cannot put inside ONNX. It covers tables, "
                "pictures and sequences. Use `fedley predict` or `fedley.load` for this run."
            )
        if schema.has_masks:
            raise Refused("Export does not cover segmentation. Use `fedley predict` or `fedley.load` for this run.")
        require_extra("Export", "onnx", "onnx", "onnxruntime", "onnxscript")
        from fedley.runs.export import export_onnx

        # Tracing that fails midway must not leave its marks on the network that predicts.
        network, stored = self._model_of(self._number_of(client), saved.network(self._network.spec))
        state = State(stored, CPU)

        def scores(raw: Tensor) -> Tensor:
            inputs = raw if network.spec.takes == "tokens" else self._standardise(raw)
            return network.mask(network.forward(inputs) if part is None else part.predictor(network, state, inputs))

        def predict(data: object) -> NDArray[Any]:
            found = self.predict(data, client)
            return found.probabilities if found.values is None else found.values

        return export_onnx(Path(path).expanduser(), saved.preprocessor, network.module, scores, saved.target, predict)

    def _model_of(self, client: int | None, network: Network) -> tuple[Network, Values]:
        """The global `network` or else a client's own, and the state of the part that predicts."""
        saved, state = self._saved, self._saved.server_state
        if client is not None:
            state = saved.client_states.get(client, state)
            if saved.client_tensors.get(client):
                network = saved.network(network.spec, client)
        network.reach(self._trained)
        return network, state

    def _number_of(self, client: int | str | None) -> int | None:
        numbers = sorted({*self._saved.client_states, *self._saved.client_tensors})
        if self._saved.header.get("completed_at_sites"):
            raise Refused(
                "This is the server's part of a personal model. Predict at a site, with the model.safetensors in its "
                "state folder."
            )
        if client is None and len(numbers) == 1:
            return numbers[0]
        if not numbers:
            if client is not None:
                raise Refused("This run has one model for all clients. Leave --client out.")
            return None
        sites = self._saved.header["sites"]
        by_name = {sites[number] if sites else str(number): number for number in numbers}
        if client is None:
            raise Refused(f"Each client has a model of its own. Pick one with --client: {some_of(by_name)}.")
        if isinstance(client, str) and client in by_name:
            return by_name[client]
        if str(client).isdecimal() and int(client) in numbers:
            return int(client)
        raise unknown_name("client", str(client), by_name, " among those that have a model")


def load(
    run: Run | str | Path,
    *,
    model: ModelFunction | str | None = None,
    predictor: type[Part] | str | None = None,
    target: type[Target] | str | None = None,
) -> TrainedModel:
    """Load a finished run, from its folder or its model.safetensors alone.

    Code is never stored. A `model` function, a `predictor` part or a `target` of your own is imported by the name
    that the run recorded, unless you pass it here.
    For a pretrained model whose folder has moved, `model` is that folder.
    """
    path = run.folder if isinstance(run, Run) else Path(run).expanduser()
    if is_study_folder(path) and not (path / MODEL).exists():
        raise Refused(f"{path} is a study. Pick one of its runs, which its results.csv lists:{_runs_of(path)}")
    if path.suffix != Path(MODEL).suffix or path.is_dir():
        if Run(path).summary["status"] == "diverged":
            raise Refused(f"The run in {path} diverged, so it has no model. Train again with a lower lr.")
        path /= MODEL

    def find(name: str) -> type[Target]:
        with _offering("target", given=target):
            return find_target(name) if target is None else given_target(target)

    saved = load_model(path, find)
    if "pretrained" in saved.header:
        if callable(model):
            raise Refused("The run fine-tuned a pretrained model. Leave model out, or give that model's folder.")
        with _offering("model", given=model):
            model, saved = recorded_model(saved, model)
    elif not callable(model):
        with _offering("model", given=model):
            fitted = saved.preprocessor
            model = find_model(model or saved.header["model"], saved.header["norm"], fitted.vocabulary, fitted.padding)
    part = None
    if recorded := saved.header["predictor"]:
        with _offering("predictor", given=predictor):
            part = build_part(predictor or recorded["part"], {recorded["name"]: recorded["settings"]})
        if part.name != recorded["name"]:
            raise Refused(f"The run predicts with the part {recorded['name']}, not {part.name}. Give that one.")
    elif predictor is not None:
        raise Refused("No part of this run holds the role 'predictor'. Leave predictor out.")
    return TrainedModel(saved, model, part)


def _runs_of(folder: Path) -> str:
    """A line for each arm and setting's first finished run. Tuning trials and outdated runs lie beside these."""
    lines: dict[tuple[str, ...], str] = {}
    for study in read_studies(folder):
        for outcome in study.outcomes:
            if outcome.status == "finished":
                entry = outcome.entry
                cell = tuple(filter(None, [study.name, entry.arm, settings_text(entry.point)]))
                lines.setdefault(cell, f"\n  {folder / study.folder_of(outcome)}  ({', '.join(cell)})")
    return "".join(list(lines.values())[:_RUNS_LISTED]) or " none has finished."


@contextmanager
def _offering(what: str, given: object) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if given is not None:
            raise
        raise Refused(f"{error} Name the run's {what} with --{what}, or as fedley.load(run, {what}=...).") from None
