"""Runs a command line, and turns whatever stops it into one line and an exit status."""

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import typer

from ..errors import Error
from ..process.signals import ENDS_ON_CTRL_C


def new_app(summary: str) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(help=summary, add_completion=False, rich_markup_mode=None, context_settings=settings)


def start(app: typer.Typer, prog: str) -> NoReturn:
    """Be the whole process."""
    # TVM and XGBoost spend seconds importing these, if they are installed. Only a rule file may need them.
    if not any(".py" in argument.lower() for argument in sys.argv[1:]):
        for name in ("torch", "sklearn"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    raise SystemExit(
        run(app, prog, sys.argv[1:], _taking_ctrl_c if ENDS_ON_CTRL_C else contextlib.nullcontext)
    )


@contextlib.contextmanager
def _taking_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C unwind a command, whatever libraries make of it. Before and after, it ends the process."""
    pressed = []

    def interrupt(*_: object) -> NoReturn:
        pressed.append(True)
        raise KeyboardInterrupt

    def unraisable(lost: Any) -> None:
        # In a finalizer or a C library's callback, Python would print the exception and go on.
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            return sys.__unraisablehook__(lost)
        return threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()

    sys.unraisablehook = unraisable
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if pressed:  # TVM, and the imports of C modules, turn it into errors of their own
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(app: typer.Typer, prog: str, arguments: Sequence[str], around: Any = contextlib.nullcontext) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = typer.main.get_command(app)
        with around(), command.make_context(prog, list(arguments) or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", prog)
        return _failed(f"{error.format_message().rstrip('.')} (see {path} --help)", 2)
    except KeyboardInterrupt as interrupt:
        return _failed(str(interrupt) or "interrupted", 128 + signal.SIGINT)
    except Error as error:
        return _failed(str(error))
    except BrokenPipeError:
        _drop_output()
        return 128 + signal.SIGPIPE  # silently, as other programs do when `head` has read enough
    except MemoryError:
        return _failed("out of memory")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        if isinstance(error, OSError):
            _drop_output()
            return _failed(str(error))
        return _failed(f"unexpected {type(error).__name__}: {error} (PYTHONDEVMODE=1 shows where)")
    return 0


def _drop_output() -> None:
    """Python would try the failed write again at exit, and print a complaint."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sys.stdout.close()


def _failed(message: str, status: int = 1) -> int:
    line = " ".join(part.strip() for part in message.splitlines())
    print("error:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)
    return status
