"""Arguments that several commands share."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from dubito.base.settings import whole_number
from dubito.errors import InputError

if TYPE_CHECKING:
    from dubito.tables.table import Reading

MethodName = Literal[
    "auto", "mclmc", "nuts", "hmc", "slice", "smc", "sgmcmc", "vi", "vi-full", "vi-flow",
    "laplace", "swag", "swa", "dropout", "ensemble", "map", "linear", "logistic", "gp",
]  # fmt: skip
Effort = Literal["quick", "normal", "thorough"]
Task = Literal["regression", "classification"]
#: "-" is standard input.
Data = Annotated[Path, Parameter(allow_leading_hyphen=True)]
Columns = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]
Switch = Annotated[bool, Parameter(negative=())]


@Parameter(name="*", group="Reading, where the file leaves it open")
@dataclass(frozen=True, kw_only=True)
class Flags:
    """Args:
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

    def reading(self) -> "Reading":
        from dubito.tables.table import Reading

        if self.header is not None:
            whole_number("--header", self.header, at_least=0)
        separator = "\t" if self.separator in ("tab", r"\t") else self.separator
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise InputError(f"--separator is {separator!r}. Give one character, or tab.")
        return Reading(**dataclasses.asdict(dataclasses.replace(self, separator=separator)))


NO_FLAGS = Flags()
