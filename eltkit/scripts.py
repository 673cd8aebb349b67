"""Using a copy of train_elt.py beside the installed one.

The kit imports from the installed script all that an edit of the model leaves alone. For the rest it asks the script
that defined the model in hand, which may be the installed one too.
"""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from eltkit.errors import require, user_error
from eltkit.script_names import OF_A_RUNS_OWN_SCRIPT

Script = Any  # a module


def script_of(model: object) -> Script:
    return sys.modules[type(model).__module__]


@functools.cache
def with_own_base(kind: Any, installed: type, own: type) -> Any:
    """A class of the kit that extends a class of the installed script, made to extend another script's instead."""
    if own is installed:
        return kind
    ahead_of_installed = type(own.__name__, (own, installed), {})
    return type(kind.__name__, (kind, ahead_of_installed), {})


@functools.cache
def module_of(path: Path, source: bytes) -> Script:
    """Run some source as a module. Unlike an import, this reads and leaves nothing in its folder."""
    module = ModuleType(f"script_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and `script_of` look for it
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def load_script(path: Path) -> Script:
    """This RUNS the file, unless it is a plain copy of the installed script."""
    import train_elt

    source = path.read_bytes()
    if source == train_elt.SCRIPT:
        return train_elt
    try:
        script = module_of(path.resolve(), source)
    except (Exception, SystemExit) as error:
        raise user_error(f"{path} cannot be loaded: {type(error).__name__}: {error}") from None
    script.UserError = train_elt.UserError  # so that there is still one class to catch
    return script


def require_drivable(script: Script, path: Path) -> None:
    lacking = [name for name in OF_A_RUNS_OWN_SCRIPT.split() if not hasattr(script, name)]
    problem = f"{path} lacks {', '.join(lacking[:3])}, so this version of elt cannot drive it"
    require(not lacking, f"{problem}: make the same edit in a copy of today's train_elt.py")
