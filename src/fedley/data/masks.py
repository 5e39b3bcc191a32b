"""Folders of pictures and of their masks: which files belong together, and to which split and site."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data.members import Member, without_wrappers
from fedley.data.partitions import Partition
from fedley.data.pictures import Picture, grey_levels
from fedley.data.split_names import site_of, split_named

_MASK = r"masks?|labels?|annotations?|trimaps?|gt|ground[ _-]?truths?|seg(?:mentation)?(?:s|class)?|(?:1st_)?manual\d?"
_ROLE = re.compile(rf"(?<![a-z])(?:(?P<mask>{_MASK})|(?:jpeg)?images?|imgs?)(?![a-z])", re.IGNORECASE)
_LIKE_MASK = re.compile(rf"(?<![a-z])(?:{_MASK})", re.IGNORECASE)
_NNUNET = {"imagesTr": "images_train", "labelsTr": "labels_train", "imagesTs": "images_test", "labelsTs": "labels_test"}
#: More folders than this with the same names in them are classes whose files are numbered.
_MOST_FOLDERS = 4
_MOST_LEVELS, _SAMPLES = 32, 5


class Pair(NamedTuple):
    picture: Member
    mask: Member | None
    #: Its folders that say neither its split nor its site, such as a patient's.
    within: tuple[str, ...]


class _Role(NamedTuple):
    #: The word that marks a mask. It is empty for a picture, and None where no folder says which the file is.
    word: str | None
    #: The file's folders without that word, as in train_masks.
    folders: tuple[str, ...]


#: The pictures and the masks that have the same folders and name.
_Matches = dict[tuple[tuple[str, ...], str], tuple[list[Member], list[Member]]]


def is_mask(path: PurePosixPath) -> bool:
    """Whether a file's folder says so, or else its name."""
    word = _role(path).word
    return bool(_word_in(path.stem) if word is None else word)


def mask_partitions(files: Sequence[Member], sites: bool) -> list[Partition[list[Pair]]]:
    """A partition for each folder of pictures, or none unless masks go with them."""
    files = without_wrappers(files)
    roles = [_role(file.path) for file in files]
    found = _matches(files, roles)
    if 2 * _paired(found) <= sum(bool(masks) for _, masks in found.values()):
        # Masks may also lie among their pictures, as 1_mask.png beside 1.png.
        roles = [role._replace(word=_word_in(file.path.stem)) for file, role in zip(files, roles, strict=True)]
        if not any(role.word for role in roles) or 2 * _paired(found := _matches(files, roles)) <= len(found):
            return []
    _refuse_two_kinds(files, roles)
    groups: dict[tuple[str, ...], list[tuple[Member, Member | None]]] = defaultdict(list)
    for (folders, _), (pictures, masks) in sorted(found.items()):
        if len(pictures) > 1 or len(masks) > 1:
            alike = some_of(each.path for each in (*pictures, *masks))
            raise Refused(f"These files seem to be of one picture: {alike}. Keep one picture and one mask.")
        if not pictures:
            raise Refused(f"The mask {masks[0].path} has no picture of its name. Add that, or move the mask away.")
        groups[folders].append((pictures[0], masks[0] if masks else None))
    partitions = []
    for folders, pairs in groups.items():
        split = split_named(*reversed(folders))
        within = tuple(name for folder in folders if (name := site_of([folder], split)))[sites:]
        site, content = site_of(folders, split) if sites else None, [Pair(*pair, within) for pair in pairs]
        partitions.append(Partition(f"{'/'.join(folders) or '.'}/", content, split, site))
    return partitions


def _role(path: PurePosixPath) -> _Role:
    folders = tuple(_NNUNET.get(folder, folder) for folder in path.parts[:-1])
    for at in reversed(range(len(folders))):
        if found := _ROLE.search(folders[at]):
            rest = folders[at].replace(found[0], "", 1).strip(" _-.")
            if not site_of([rest], split_named(rest)):
                above = (folder for folder in folders[:at] if not _ROLE.fullmatch(folder))  # annotations/trimaps
                return _Role(_word_in(found[0]), (*above, *filter(None, [rest]), *folders[at + 1 :]))
    return _Role(None, folders)


def _word_in(name: str) -> str:
    return next((found["mask"].lower().rstrip("s") for found in _ROLE.finditer(name) if found["mask"]), "")


def _matches(files: Sequence[Member], roles: Sequence[_Role]) -> _Matches:
    """By the files' exact names, unless more of them pair up without their words."""

    def by(stem: Callable[[PurePosixPath], str]) -> _Matches:
        found: _Matches = defaultdict(lambda: ([], []))
        for file, (word, folders) in zip(files, roles, strict=True):
            if word is not None:
                found[folders, stem(file.path)][bool(word)].append(file)
        return found

    return max(by(lambda path: path.stem), by(_bare_stem), key=_paired)


def _paired(found: _Matches) -> int:
    return sum(map(all, found.values()))


def _bare_stem(path: PurePosixPath) -> str:
    """The same for 21_training, 21_mask and nnU-Net's 21_0000."""
    words = re.findall(r"[^\W_]+", re.sub(r"train(ing)?|test", "", _ROLE.sub("", path.stem.lower())))
    return re.sub(r"(_0000)+$", "", "_".join(words))


def _refuse_two_kinds(files: Sequence[Member], roles: Sequence[_Role]) -> None:
    """In DRIVE, 1st_manual has the vessels and mask has the field of view."""
    first: dict[str | None, tuple[str, Member]] = {}
    for (word, folders), file in dict(zip(roles, files, strict=True)).items():
        site = site_of(folders, split_named(*reversed(folders)))
        if word and (other := first.setdefault(site, (word, file)))[0] != word:
            raise Refused(
                f"{other[1].path} and {file.path} seem to be two kinds of mask. Move one kind away, or name them alike."
            )


def refuse_masks(name: str, pictures: Sequence[Member]) -> None:
    """Masks that have found no pictures must not be taken for a class."""
    pictures, by_word = without_wrappers(pictures), defaultdict(list)
    for each in pictures:
        by_word[bool(_LIKE_MASK.search(str(each.path.parent)))].append(each)
    found = (_by_pixels(folders, same_sizes=True) for folders in _side_by_side(pictures))
    pair = next(filter(None, found), None)
    if not pair and len(by_word) == 2 and (pair := _by_pixels([*by_word.values()], same_sizes=False)):
        pair = pair if pair[1] in by_word[True] else None
    if pair:
        raise Refused(
            f"In {name}, {pair[1].path} seems to be the mask of a picture such as {pair[0].path}. That is "
            "segmentation, for which two folders named images and masks hold files of the same names. To classify "
            "pictures, give a folder for each class."
        )


def _side_by_side(pictures: Sequence[Member]) -> list[list[list[Member]]]:
    """For each set of folders whose files have the same names, each folder's files."""
    holders: dict[Any, dict[str, Member]] = defaultdict(dict)
    for member in pictures:
        above, stem = member.path.parts[:-1], _bare_stem(member.path)
        for depth, top in enumerate(above):
            holders[above[:depth], above[depth + 1 :], stem][top] = member
    shared = defaultdict(list)
    for (parent, *_), files in holders.items():
        if 2 <= len(files) <= _MOST_FOLDERS:
            shared[parent, tuple(files)].append(files)
    return [[[files[top] for files in found] for top in tops] for (_, tops), found in shared.items()]


def _by_pixels(folders: Sequence[Sequence[Member]], same_sizes: bool) -> tuple[Member, Member] | None:
    """A picture and a mask, if one folder has pictures of many levels and the others have flat areas of a few."""
    samples = (files[:: max(1, len(files) // _SAMPLES)][:_SAMPLES] for files in folders)
    levels = [[grey_levels(Picture(str(each.path), each.read)) for each in files] for files in samples]
    if same_sizes and len({tuple(each.shape for each in held) for held in levels}) > 1:
        return None
    masks = [at for at, held in enumerate(levels) if all(map(_is_flat, held)) and any(map(np.ptp, held))]
    inputs = [at for at in range(len(levels)) if at not in masks]
    if masks and len(inputs) == 1 and any(len(np.unique(each)) > _MOST_LEVELS for each in levels[inputs[0]]):
        return folders[inputs[0]][0], folders[masks[0]][0]
    return None


def _is_flat(levels: NDArray[Any]) -> bool:
    dark, light = levels < 48, (levels > 207) & (levels < 256)
    if light.any() and dark.any() and (dark | light).mean() > 0.97:  # JPEG blurs black and white
        levels = light
    return len(np.unique(levels)) <= _MOST_LEVELS and np.sum(levels[:, 1:] == levels[:, :-1]) > 0.6 * levels.size
