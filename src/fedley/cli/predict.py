"""`fedley predict`."""

import csv
import io
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedley.cli.output import point_to, require_suffix, tell, writing
from fedley.core.errors import Refused, some_of
from fedley.core.files import write_file
from fedley.core.text import counted, spreadsheet_text

FinishedRun = Annotated[Path, typer.Argument(help="A finished run's folder, or its model.safetensors.")]
Client = Annotated[str | None, typer.Option(help="A client's number or a site's name, for personal models.")]
Model = Annotated[str | None, typer.Option(help="module:function or a folder, if the model has moved.")]
Predictor = Annotated[str | None, typer.Option(help="module:Class, if your own predicting part has moved.")]
Target = Annotated[str | None, typer.Option(help="module:Class, if your own target has moved.")]


def predict(
    run: FinishedRun,
    data: Annotated[str, typer.Argument(help="A table, pictures, texts, arrays or a named data set's test split.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Standard output if unset. For segmentation, a folder for the masks."),
    ] = None,
    client: Client = None,
    encoding: Annotated[str | None, typer.Option(help="A text file's encoding, in place of detection.")] = None,
    model: Model = None,
    predictor: Predictor = None,
    target: Target = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each class.")] = False,
    max_tokens: Annotated[int, typer.Option(help="For generation, the longest answer.")] = 256,
) -> None:
    """Apply a finished run to new data."""

    if out is not None and out.exists() and Path(data).exists() and out.samefile(data):
        raise Refused(f"--out would overwrite the data, {data}. Choose another file.")

    from fedley.runs.trained import load

    trained = load(run, model=model, predictor=predictor, target=target)
    if trained.target != "segmentation":
        require_suffix(out, "--out", "CSV")
    elif out is None or out.suffix.lower() == ".csv" or out.is_file():
        raise Refused("This run predicts masks, which are written as PNG files. Name a folder for them with --out.")
    if probabilities and not trained.has_probabilities:
        raise Refused(f"This run's target, {trained.target}, has no probabilities. Leave --probabilities out.")
    found = trained.predict(data, client, encoding, max_tokens)
    if found.masks is not None and out is not None:
        tell(found.notes)
        _write_masks(out, found.names, found.masks)
        return
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    words = {"sample": found.names, **({"smiles": found.smiles} if found.smiles else {})}
    if found.values is not None and found.values.ndim == 2:
        columns = zip(*(label.split("; ") for label in found.labels), strict=True)
        words |= zip((f"prediction({name})" for name in trained.classes), columns, strict=False)
    else:
        words["prediction"] = found.labels
    # Yes-or-no labels are not alternatives, so there is no one confidence, and their probabilities are the result.
    confidence = ["confidence"] if trained.has_probabilities and trained.target != "multilabel" else []
    by_class = [f"p({name})" for name in trained.classes] if probabilities or trained.target == "multilabel" else []
    writer.writerow([*words, *confidence, *map(spreadsheet_text, by_class)])
    for cells, row in zip(zip(*words.values(), strict=True), found.probabilities, strict=True):
        numbers = [*([row.max()] if confidence else []), *(row if by_class else [])]
        writer.writerow([*map(spreadsheet_text, cells), *(f"{each:.6f}" for each in numbers)])

    tell(found.notes)
    if out is None:
        sys.stdout.write(text.getvalue())
        return
    with writing(out):
        write_file(out, text.getvalue())
    commonest = (f"{label or 'no positive'} ({count:,})" for label, count in Counter(found.labels).most_common())
    spread = some_of(commonest) if found.values is None else f"{found.values.min():g} to {found.values.max():g}"
    tell([f"Predicted {counted(len(found.labels), 'sample')}" + f": {spread}" * (trained.target != "generation") + "."])
    point_to("Predictions", out)


def _write_masks(folder: Path, names: Sequence[str], masks: Sequence[Any]) -> None:
    """Each is named like its picture. No file is replaced, since it could be a picture or a true mask."""
    from PIL import Image

    # A name in an archive may lead out of its folder.
    paths = [folder.joinpath(*(part for part in Path(name).parts if part != "..")) for name in names]
    stems = Counter(path.with_suffix("") for path in paths)
    paths = [Path(f"{path if stems[path.with_suffix('')] > 1 else path.with_suffix('')}.png") for path in paths]
    if taken := [path for path in paths if path.exists()]:
        raise Refused(f"The masks would replace {some_of(taken, 3)}. Give --out a new folder.")
    for path, mask in zip(paths, masks, strict=True):
        with writing(path):
            Image.fromarray(mask).save(path)
    tell([f"Predicted {counted(len(masks), 'mask')}."])
    point_to("Masks", folder)
