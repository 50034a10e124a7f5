"""Looking up a detector family by name. Packages add one as an `esslocal.families` entry point."""

import functools
import pkgutil
from typing import Any

from esslocal.detectors.interface import Family
from esslocal.utils.errors import InputError

BUILT_IN_FAMILIES = {
    "classifier": "esslocal.detectors.classifier:Classifier",
    "neural": "esslocal.detectors.neural:Neural",
    "pooled": "esslocal.detectors.classical.pooled:Pooled",
    "weak": "esslocal.detectors.weak:Weak",
    "words": "esslocal.detectors.classical.words:Words",
}


@functools.cache
def find_family(name: str) -> Family[Any]:
    """Import and instantiate the family `name`.

    `name` may come from a model file, so it is only a key: nothing but registered code is imported.
    """
    import_paths = BUILT_IN_FAMILIES
    if name not in import_paths:
        from importlib.metadata import entry_points

        plugins = entry_points(group="esslocal.families")
        import_paths = import_paths | {plugin.name: plugin.value for plugin in plugins}
    if name not in import_paths:
        installed = ", ".join(import_paths)
        raise InputError(f"no detector family {name!r}; the installed families are {installed}")
    family: Family[Any] = pkgutil.resolve_name(import_paths[name])()
    return family
