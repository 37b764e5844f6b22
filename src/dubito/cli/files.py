"""This module checks the files that commands read and write."""

import itertools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from dubito.errors import InputError
from dubito.storage.files import require_writable

if TYPE_CHECKING:
    from dubito.tables.posterior import TablePosterior

#: A file's name has at most so many characters of the target's, to stay within 255 bytes.
_TARGET_LENGTH = 40


def table_model(path: Path, device: str) -> "TablePosterior":
    """Load a model file onto a device, and raise unless it was fitted to a table."""
    from dubito.loading import load
    from dubito.tables.posterior import TablePosterior

    if not isinstance(posterior := load(path), TablePosterior):
        raise InputError(f"{path} was fitted in Python to plain arrays, so it knows no columns.")
    return posterior.to(device)


def require_room_for_a_model(out: Path, *sources: Path) -> None:
    """Raise if writing a model to `out` would destroy a file of another kind."""
    from dubito.storage.container import is_model

    require_safe_output(out, *sources)
    if _has_content(out) and not is_model(out):
        raise InputError(f"{out} exists and is not a model file of Dubito. Choose another --out.")


def usual_model_path(data: Path) -> Path:
    """Return NAME.dubito beside the data, or in the current folder if that cannot be."""
    folder = data.parent if data.is_file() and os.access(data.parent, os.W_OK) else Path()
    name = "model" if str(data) == "-" else Path(data.name.removesuffix(".gz")).stem
    return folder / f"{name}.dubito"


def model_path_for(target: str, usual: Path) -> Path:
    """Return the path of this target's earlier model, or else the first that destroys nothing.

    The paths are NAME.dubito, NAME.TARGET.dubito, NAME.TARGET-2.dubito and so on.
    """
    label = re.sub(r"\W+", "_", target).strip("_")[:_TARGET_LENGTH] or "target"
    paths = [usual, usual.with_suffix(f".{label}.dubito")]
    numbers = itertools.count(2)
    while _is_taken(paths[-1]):
        paths.append(usual.with_suffix(f".{label}-{next(numbers)}.dubito"))
    earlier = (path for path in paths if _has_content(path) and _target_of(path) == target)
    return next(earlier, None) or next(path for path in paths if not _is_taken(path))


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_taken(path: Path) -> bool:
    return path.is_dir() or _has_content(path)


def _target_of(path: Path) -> str | None:
    """Return the column that a file's model predicts, or None if this release cannot tell."""
    try:
        return table_model(path, "cpu").encoding.outcome.name
    except InputError:
        return None


def require_room_for_a_page(out: Path, *sources: Path) -> None:
    """Raise unless `out` is a safe place for a report, with the name of a web page."""
    require_safe_output(out, *sources)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page, and {out} does not end in .html.")


def require_no_other_page(out: Path) -> None:
    """Raise if `out` holds anything but a report of Dubito's, which is known by its verdict."""
    if _has_content(out):
        with out.open("rb") as file:
            start = file.read(2**16)
        if not re.search(rb'<section class="verdict \w+" id="verdict">', start):
            raise InputError(f"{out} exists and is no report of Dubito. Choose another --report.")


def require_safe_output(out: Path, *sources: Path) -> None:
    """Raise if `out` cannot be written, or is one of the command's inputs."""
    require_writable(out)
    for source in sources:
        if out.is_file() and source.exists() and out.samefile(source):
            raise InputError(f"writing {out} would overwrite the input. Choose another --out.")
