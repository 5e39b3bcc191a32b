"""The user's own parts and model, as the files that an app must carry to every node."""

import sys
from modulefinder import ModuleFinder
from pathlib import Path

from fedley.core.errors import Refused
from fedley.core.imports import import_object, is_installed_file


def portable(reference: str, files: dict[str, Path]) -> str:
    """The name by which a node finds it. Its module, and those beside it that it imports, are added to `files`."""
    if ":" not in reference:
        return reference
    import_object(reference)
    location, _, name = reference.rpartition(":")
    module = Path(location).stem if location.endswith(".py") else location
    file = Path(sys.modules[module].__file__ or "").resolve()
    if is_installed_file(str(file)) or module.partition(".")[0] == "fedley":
        return f"{module}:{name}"
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
    finder = ModuleFinder([str(root)], excludes=["fedley"])
    finder.import_hook(module)
    for found in finder.modules.values():
        if source := getattr(found, "__file__", None):
            place = Path(source).relative_to(root).as_posix()
            if files.setdefault(place, Path(source)) != Path(source):
                raise Refused(f"Both {files[place]} and {source} would be the app's {place}. Rename one.")
    return f"{module}:{name}"
