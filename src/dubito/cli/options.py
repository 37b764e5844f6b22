"""This module declares the arguments that several commands share."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from dubito.errors import InputError, summarise

if TYPE_CHECKING:
    from dubito.tables.table import ReadOptions

MethodName = Literal[
    "auto", "mclmc", "nuts", "hmc", "slice", "smc", "sgmcmc", "vi", "vi-full", "vi-flow",
    "laplace", "swag", "swa", "dropout", "ensemble", "map", "linear", "logistic", "gp",
]  # fmt: skip
Effort = Literal["quick", "normal", "thorough"]
TaskName = Literal["regression", "classification", "count", "ordinal"]
#: "-" is standard input.
DataPath = Annotated[Path, Parameter(allow_leading_hyphen=True)]
Columns = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]
MethodNames = Annotated[tuple[MethodName, ...], Parameter(negative=(), show_default=False)]
Switch = Annotated[bool, Parameter(negative=())]
#: A scheduler gets so many seconds to answer, so that a wrong address fails and does not hang.
_DASK_TIMEOUT = 10


@Parameter(name="*", group="Reading, where the file leaves it open")
@dataclass(frozen=True, kw_only=True)
class ReadingFlags:
    """These flags say how to read a table.

    Args:
        header: The line that has the headings. 0 means none, and columns go by number from 1.
        separator: One character, or tab.
        decimal: The decimal mark: . or ,
        dates: How to read 01/02/2024.
        encoding: Such as shift_jis, where it is not UTF-8, UTF-16 or Windows-1252.
        sheet: Of a workbook, by name.
    """

    header: int | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def options(self) -> "ReadOptions":
        from dubito.tables.table import ReadOptions

        return ReadOptions(**asdict(self))


@Parameter(name="*", group="What kind of number the target is; by default the fit finds out")
@dataclass(frozen=True, kw_only=True)
class TargetFlags:
    """These flags say what values the target can take, and how each row counts.

    Args:
        min: The least possible value. Write --min=-inf for none.
        max: The greatest possible value.
        exposure: A column that multiplies a count's mean, such as the years at risk.
        event: A column that is false where the target is only known to be larger.
        weight: A column that multiplies each row's likelihood and score.
    """

    min: Annotated[float | None, Parameter(allow_leading_hyphen=True)] = None
    max: Annotated[float | None, Parameter(allow_leading_hyphen=True)] = None
    exposure: str | None = None
    event: str | None = None
    weight: str | None = None


@Parameter(name="*", group="How the rows depend on each other; by default the fit finds out")
@dataclass(frozen=True, kw_only=True)
class Dependence:
    """These flags say how the rows to predict differ from those of the table.

    Args:
        time: A column of dates or numbers. The rows to predict lie in the future.
        group: A column of labels. The rows to predict may belong to new groups.
        independent: Neither holds, so look for no time and no groups.
    """

    time: str | None = None
    group: str | None = None
    independent: Switch = False


@Parameter(name="*", group="Workers")
@dataclass(frozen=True, kw_only=True)
class Workers:
    """These flags say where the work runs.

    Args:
        jobs: Cores to use; -1 for all, and -2 for all but one.
        scheduler: The address of a Dask scheduler, whose workers then run the chains and folds.
    """

    jobs: int | None = None
    scheduler: str | None = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Send the work to the scheduler inside this context, if one was named."""
        from dubito.runtime.workers import require_jobs

        require_jobs("--jobs", self.jobs)
        with contextlib.ExitStack() as stack:
            if self.scheduler is not None:
                import joblib

                # Dask logs a lost connection at length, and the error says it in one line.
                stack.callback(logging.disable, logging.root.manager.disable)
                logging.disable()
                stack.callback(_close, _client(self.scheduler))
                stack.enter_context(joblib.parallel_config(backend="dask"))
            yield


def _close(client: Any) -> None:
    """Close a client, without waiting long for a scheduler that is lost."""
    with contextlib.suppress(OSError):
        client.close(timeout=_DASK_TIMEOUT)


def _client(address: str) -> Any:
    """Connect to a Dask scheduler, and wait until it has a worker."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'dubito[dask]'.") from None
    try:
        client = Client(address, timeout=_DASK_TIMEOUT)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address} ({summarise(error)}).") from None
    try:
        client.wait_for_workers(1, timeout=_DASK_TIMEOUT)
    except OSError:
        _close(client)
        raise InputError(f"the Dask scheduler at {address} has no workers. Start some.") from None
    return client


NO_FLAGS, HERE, UNKNOWN, ANY_KIND = ReadingFlags(), Workers(), Dependence(), TargetFlags()
