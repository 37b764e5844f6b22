"""The `dubito` command. Nothing heavy is imported until a command runs."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from dubito.cli import commands
from dubito.errors import FitError, InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 bad input or usage, 1 anything else."""
    app = App(
        name="dubito",
        help="Fit a Bayesian neural network to a table, and predict with honest uncertainty.",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for command in (commands.fit, commands.predict, commands.evaluate):
        app.command(command, sort_key=len(list(app)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A heading that the terminal's encoding lacks must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Ends as Ctrl-C does, so that a partly written file is removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        return _fail(f"{error} See dubito --help.", 2)
    except InputError as error:
        return _fail(str(error), 2)
    except BrokenPipeError:
        # The reader has all that it wants, as with `| head`. Keep Python's last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (FitError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted.", 1)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _fail(message: str, status: int) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
