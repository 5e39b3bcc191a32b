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

_MASK = r"masks?|labels?|annotations?|gt|ground[ _-]?truths?|seg(?:mentation)?(?:s|class)?|(?:1st_)?manual\d?"
_ROLE = re.compile(rf"(?<![a-z])(?:(?P<mask>{_MASK})|(?:jpeg)?images?|imgs?)(?![a-z])", re.IGNORECASE)
#: More folders than this with the same names in them are classes whose files are numbered.
_MOST_FOLDERS = 4
_MOST_LEVELS, _SAMPLES = 32, 5


class Pair(NamedTuple):
    picture: Member
    mask: Member | None


def is_mask(path: PurePosixPath) -> bool | None:
    """Whether a file lies in a folder of masks or of pictures. None if it is in neither."""
    return _role(path)[0]


def mask_partitions(files: Sequence[Member], sites: bool) -> list[Partition[list[Pair]]]:
    """A partition for each folder of pictures, or none unless masks go with them."""
    files = without_wrappers(files)
    roles = [_role(file.path) for file in files]

    def paired(stem: Callable[[PurePosixPath], str]) -> dict[Any, tuple[list[Member], list[Member]]]:
        found: dict[Any, tuple[list[Member], list[Member]]] = defaultdict(lambda: ([], []))
        for file, (mask, folders) in zip(files, roles, strict=True):
            if mask is not None:
                found[folders, stem(file.path)][mask].append(file)
        return found

    by_name = max(map(paired, (lambda path: path.stem, _bare_stem)), key=lambda found: sum(map(all, found.values())))
    if 2 * sum(map(all, by_name.values())) <= sum(bool(masks) for _, masks in by_name.values()):
        return []
    groups: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
    for (folders, _), (pictures, masks) in sorted(by_name.items()):
        if len(pictures) > 1 or len(masks) > 1:
            alike = some_of(each.path for each in (*pictures, *masks))
            raise Refused(f"These files seem to be of one picture: {alike}. Keep one picture and one mask.")
        groups[folders] += [Pair(picture, masks[0] if masks else None) for picture in pictures]
    splits = {folders: split_named(*reversed(folders)) for folders, pairs in groups.items() if pairs}
    return [
        Partition(f"{'/'.join(folders) or '.'}/", groups[folders], split, site_of(folders, split) if sites else None)
        for folders, split in splits.items()
    ]


def _role(path: PurePosixPath) -> tuple[bool | None, tuple[str, ...]]:
    """What `is_mask` says, and the file's folders without the word that says so, as in train_masks."""
    folders = path.parts[:-1]
    for at in reversed(range(len(folders))):
        if found := _ROLE.search(folders[at]):
            rest = folders[at].replace(found[0], "", 1).strip(" _-.")
            if not site_of([rest], split_named(rest)):
                return bool(found["mask"]), (*folders[:at], *filter(None, [rest]), *folders[at + 1 :])
    return None, folders


def _bare_stem(path: PurePosixPath) -> str:
    """The same for 21_training and 21_mask."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"train(ing)?|test", "", _ROLE.sub("", path.stem.lower()))))


def refuse_masks(name: str, pictures: Sequence[Member]) -> None:
    """Masks in a folder of another name must not be taken for a class."""
    holders: dict[Any, dict[str, Member]] = defaultdict(dict)
    for member in pictures:
        above, stem = member.path.parts[:-1], _bare_stem(member.path)
        for depth, top in enumerate(above):
            holders[above[:depth], above[depth + 1 :], stem][top] = member
    side_by_side = defaultdict(list)
    for (parent, *_), files in holders.items():
        if 2 <= len(files) <= _MOST_FOLDERS:
            side_by_side[parent, tuple(files)].append(files)
    for (parent, tops), shared in side_by_side.items():
        samples = shared[:: max(1, len(shared) // _SAMPLES)][:_SAMPLES]
        if pair := _by_pixels({top: [files[top] for files in samples] for top in tops}):
            inputs, masks = ("/".join([*parent, top, ""]) for top in pair)
            raise Refused(
                f"In {name}, {masks} holds a mask for each picture in {inputs}. That is segmentation, for which the "
                "two folders are named images and masks. To classify pictures, give a folder for each class."
            )


def _by_pixels(samples: dict[str, list[Member]]) -> tuple[str, str] | None:
    """One folder has pictures of many levels, and the others have flat areas of a few, at the same sizes."""
    levels = {top: [grey_levels(Picture(top, each.read)) for each in held] for top, held in samples.items()}
    if len({tuple(each.shape for each in held) for held in levels.values()}) > 1:
        return None
    masks = [top for top, held in levels.items() if all(map(_is_flat, held)) and any(map(np.ptp, held))]
    inputs = [top for top in levels if top not in masks]
    if masks and len(inputs) == 1 and any(len(np.unique(each)) > _MOST_LEVELS for each in levels[inputs[0]]):
        return inputs[0], masks[0]
    return None


def _is_flat(levels: NDArray[Any]) -> bool:
    dark, light = levels < 48, (levels > 207) & (levels < 256)
    if light.any() and dark.any() and (dark | light).mean() > 0.97:  # JPEG blurs black and white
        levels = light
    return len(np.unique(levels)) <= _MOST_LEVELS and np.sum(levels[:, 1:] == levels[:, :-1]) > 0.6 * levels.size
