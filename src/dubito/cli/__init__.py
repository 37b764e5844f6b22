"""This package is the `dubito` command. Nothing heavy is imported until a command runs."""

import _thread
import atexit
import contextlib
import gc
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from cyclopts import App, CycloptsError

from dubito.cli import analysis, commands, streams
from dubito.errors import FitError, InputError

#: Python's own threshold is 700 new objects.
_OBJECTS_PER_COLLECTION = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its status: 0 if done, 2 for bad input or usage, and else 1."""
    if arguments is None:
        # This process is ours. Importing torch makes a million objects that live to the end, and
        # the garbage collector would walk them again and again, for a second in all.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    app = App(
        name="dubito",
        help="Fit a Bayesian neural network to a table, and predict with honest uncertainty.",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    basic = commands.fit, commands.predict, commands.evaluate
    for command in (*basic, analysis.compare, analysis.report, analysis.suggest, commands.export):
        app.command(command, sort_key=len(list(app)))
    hook = sys.unraisablehook
    try:
        with streams.guarded(), _interruptible():
            app(arguments, print_error=False, exit_on_error=False)
        return 0
    except CycloptsError as error:
        return _fail(f"{error} See dubito --help.", 2)
    except InputError as error:
        return _fail(str(error), 2)
    except BrokenPipeError:
        return 1  # The reader has all that it wants, as with `| head`.
    except (FitError, OSError) as error:
        # A writer that was left half way, as a workbook's is, fails again when it is collected.
        sys.unraisablehook = lambda _: None
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted.", 1)
    finally:
        if sys.unraisablehook is not hook:
            gc.collect()
            sys.unraisablehook = hook


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Let SIGTERM end a run as Ctrl-C does, so that a partly written file is removed."""
    reminders: list[threading.Timer] = []

    def stop(number: int, frame: object) -> None:
        # A library may swallow the exception, so it is raised again each second.
        reminders.append(threading.Timer(1, _thread.interrupt_main, [number]))
        reminders[-1].start()
        raise KeyboardInterrupt

    signals = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in signals}
    try:
        yield
    finally:
        for reminder in reminders:
            reminder.cancel()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _fail(message: str, status: int) -> int:
    with streams.guarded():
        print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
