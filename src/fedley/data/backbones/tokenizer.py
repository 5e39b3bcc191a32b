"""A pretrained model's own tokenizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path

from fedley.core.errors import Refused, first_line, require_extra
from fedley.core.hub_models import MODEL_ID, download, files_digest, local_copy
from fedley.data.chat import Chat

#: The ones that messages suggest.
TEXT_ENCODER, LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
#: All that is ever downloaded or read for it: no code, and no pickle.
TOKENIZER_FILES = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *_VOCABULARIES,
)
#: Only generation uses it, so only there is it part of the revision.
_TEMPLATE = "chat_template.jinja"
_TEXTS_AT_ONCE = 1024
#: No text has tokens this long on average, so the rest of a very long one need not be read.
_CHARACTERS_A_TOKEN = 64


class Tokenizer:
    def __init__(self, folder: Path, name: str) -> None:
        if not has_tokenizer(folder):
            raise Refused(
                f"The data is text, and {name} has no tokenizer. Choose a model for text, such as "
                f"{TEXT_ENCODER}, or save its tokenizer beside it with save_pretrained."
            )
        require_transformers()
        from transformers import AutoConfig, AutoTokenizer

        safely = {"trust_remote_code": False, "local_files_only": True}
        try:
            with quiet_transformers():
                # A text that spells [PAD] is not padding.
                own = AutoTokenizer.from_pretrained(folder, split_special_tokens=True, **safely)
                positions = getattr(AutoConfig.from_pretrained(folder, **safely), "max_position_embeddings", 0) or 0
        except Exception as error:  # transformers raises errors of many kinds
            raise Refused(
                f"Cannot load the tokenizer of {name} ({first_line(error)}). Choose a model that is part of "
                "transformers and has a tokenizer.json: a repository's own code is never run."
            ) from None
        self._own, self._name = own, name
        self.size: int = max(own.get_vocab().values()) + 1
        self.padding: int = next((each for each in (own.pad_token_id, own.eos_token_id) if each is not None), 0)
        #: The most tokens that the model takes.
        self.limit: int = int(min(own.model_max_length, positions if positions > 0 else own.model_max_length))

    @cached_property
    def chat(self) -> Chat:
        return Chat(self._own, self._name)

    def check_length(self, length: int) -> None:
        if not (special := self._own.num_special_tokens_to_add()) < length <= self.limit:
            raise Refused(
                f"text_length = {length}, but {self._name} takes from {special + 1} to {self.limit:,} tokens. Give "
                "a length in that range."
            )

    def ids(self, texts: Iterable[str], length: int, keep_end: bool = False) -> Iterator[tuple[list[int], bool]]:
        """Each text's ids, and whether it was cut."""
        self._own.truncation_side, most = "left" if keep_end else "right", length * _CHARACTERS_A_TOKEN
        remaining = (text[-most:] if keep_end else text.strip()[:most] for text in texts)
        while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
            with quiet_transformers():
                found = self._own(batch, truncation=True, max_length=length + 1)["input_ids"]
                long = [text for text, ids in zip(batch, found, strict=True) if len(ids) > length]
                cut = iter(self._own(long, truncation=True, max_length=length)["input_ids"] if long else ())
            yield from [(next(cut), True) if len(ids) > length else (ids, False) for ids in found]


def has_tokenizer(folder: Path) -> bool:
    return any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))


def _has_template(folder: Path) -> bool:
    is_own_file = (folder / _TEMPLATE).is_file()
    return has_tokenizer(folder) and (
        is_own_file or b'"chat_template"' in (folder / "tokenizer_config.json").read_bytes()
    )


def tokenizer_files(model: str, chat: bool = True) -> list[Path]:
    """Those of a model's folder. A hub id has none."""
    folder, patterns = local_folder(model), (*TOKENIZER_FILES, *[_TEMPLATE] * chat)
    return sorted(file for pattern in patterns for file in folder.glob(pattern)) if folder else []


def find_tokenizer(model: str, revision: str | None = None, chat: bool = False) -> tuple[Tokenizer, str, str]:
    """The tokenizer, its model's hub id or full path, and its revision. `revision` is the one that a run recorded."""
    if folder := local_folder(model):
        name, found = str(folder), files_digest(tokenizer_files(model, chat))[:40]
    elif hub_id := MODEL_ID.fullmatch(model):
        name, wanted, files = hub_id["name"], revision or hub_id["revision"], (*TOKENIZER_FILES, _TEMPLATE)
        # A copy that was downloaded for another use may lack the template.
        if not (folder := local_copy(name, wanted, files, _has_template if chat else has_tokenizer)):
            require_transformers()
            folder = download("model", name, wanted, files)
        found = folder.name
    else:
        raise Refused(
            f"The model {model} is neither a folder nor a Hugging Face id. Give a folder that save_pretrained wrote, "
            f"or an id such as hf:{TEXT_ENCODER}."
        )
    if revision not in (None, found):
        raise Refused(f"The tokenizer of {name} has changed since the run. Restore its files, or train again.")
    return Tokenizer(folder, name), name, found


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def local_folder(model: str) -> Path | None:
    folder = Path(path := model.removeprefix("hf:")).expanduser()
    return folder.absolute() if path and folder.is_dir() else None


def require_transformers() -> None:
    require_extra("A pretrained model", "backbones", "transformers")
