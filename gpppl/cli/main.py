"""Argument parsing and error handling. Commands are imported lazily, so that --help is fast."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import gpppl
from gpppl.cli.defaults import DEFAULT_OUTPUT_DIRECTORY
from gpppl.utils.environment import pause_garbage_collection

_EXAMPLES = """examples:
  gpppl fit nile --target volume
  gpppl fit co2 --target co2 --kernel Linear --kernel "Linear + Periodic(period=year)"
  gpppl predict gpppl-results new.csv > predictions.csv"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=_EXAMPLES, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gpppl: error: {message}. See {self.prog} --help.\n")


def _make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"needs a whole number ≥ {minimum}, not {text!r}")
        return int(text)

    return parse_integer


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    from gpppl.presets.likelihoods import LIKELIHOODS

    add_argument = parser.add_argument
    add_argument(
        "table", help="a CSV, TSV, Parquet or Excel file, or co2, nile, penguins or sunspots"
    )
    summary = "the column to predict; repeat it for several related outputs"
    add_argument("--target", required=True, action="append", metavar="COL", help=summary)
    add_argument(
        "--inputs", nargs="+", action="extend", metavar="COL", help="default: all the others"
    )
    summary = "inputs whose numbers are labels"
    add_argument(
        "--categorical", nargs="+", action="extend", default=[], metavar="COL", help=summary
    )
    add_argument(
        "--kernel", action="append", metavar="EXPR", help="repeat to compare; default: Matern52"
    )
    summary = (
        "default: binomial with --trials, poisson with --exposure, logit for two values, "
        "softmax for more labels, else normal"
    )
    add_argument("--likelihood", choices=list(LIKELIHOODS), help=summary)
    summary = "the kernel of log sigma, for noise that varies with the inputs"
    add_argument("--noise-kernel", metavar="EXPR", help=summary)
    add_argument("--exposure", metavar="COL", help="the factor that multiplies each row's rate")
    add_argument("--trials", metavar="COL", help="each row's number of binomial trials")
    add_argument("--weights", metavar="COL", help="the number of observations that a row averages")
    add_argument("--censored", metavar="COL", help="-1, 0 or 1, for left, none or right")
    summary = 'such as "ls=InverseGamma(5, 20)"; may be repeated'
    add_argument("--prior", action="append", default=[], metavar="NAME=DIST", help=summary)
    add_argument("--mean", type=float, metavar="X", help="f's mean; default: estimated")
    add_argument("--order", nargs="+", metavar="LABEL", help="ordinal labels, the lowest first")
    add_argument("--positive", metavar="LABEL", help="the class whose probability is given")
    add_argument(
        "--draws",
        type=_make_integer_parser(100),
        default=1000,
        metavar="N",
        help="in each of four chains",
    )
    add_argument(
        "--seed",
        type=_make_integer_parser(0),
        metavar="N",
        help="default: a new one, which is printed",
    )
    add_argument(
        "--out",
        metavar="DIR",
        help=f"default: {DEFAULT_OUTPUT_DIRECTORY}, numbered if that is taken",
    )
    add_argument(
        "--overwrite", action="store_true", help="replace earlier results in that directory"
    )
    _add_format_arguments(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "directory", metavar="DIR", help="a directory that gpppl fit wrote, or one saved fit"
    )
    add_argument("table", help="a table with the input columns, in any order")
    add_argument("--model", help="a model's number or kernel; default: the best")
    add_argument(
        "--ci-prob", type=float, metavar="P", help="the intervals' probability; default: 0.89"
    )
    summary = "give the probability that the target exceeds each of these values"
    add_argument("--survival-at", nargs="+", type=float, metavar="T", help=summary)
    _add_format_arguments(parser)


def _add_format_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("for a file that doesn't show it").add_argument
    add_argument("--decimal", choices=("point", "comma"), help="the decimal mark")
    add_argument("--dates", choices=("day-first", "month-first"), help="how to read 01/02/2024")
    summary = "a missing-value code such as -999, or none; may be repeated"
    add_argument("--missing", action="append", default=[], metavar="CODE", help=summary)
    add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")
    add_argument("--encoding", metavar="NAME", default="utf-8-sig", help="default: UTF-8")


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="gpppl", description="Fit Gaussian processes to a table, and predict.")
    parser.add_argument("--version", action="version", version=f"gpppl {gpppl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "fit, verify and compare models, and write a report"
    fit = commands.add_parser("fit", help=summary, description=summary.capitalize() + ".")
    # Listing the likelihoods imports NumPy, which `gpppl --help` and `--version` do not need.
    if "fit" in arguments:
        _add_fit_arguments(fit)

    summary = "print predictions for a table's rows as CSV"
    predict = commands.add_parser("predict", help=summary, description="P" + summary[1:] + ".")
    _add_predict_arguments(predict)
    return parser.parse_args(arguments)


def _format_message(kind: str, message: object) -> str:
    return f"gpppl: {kind}: {' '.join(str(message).split())}"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`), and return the exit status."""
    options = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Predictions are a UTF-8 file. Messages keep the terminal's encoding, such as cp1252.
        encoding = "utf-8" if options.command == "predict" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with pause_garbage_collection():
            from gpppl.cli import commands

        with warnings.catch_warnings():
            # Deprecation warnings between dependencies are not actionable for the user.
            for kind in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", kind)
            warnings.showwarning = lambda text, *_: print(
                _format_message("warning", text), file=sys.stderr
            )
            run_command = commands.run_fit if options.command == "fit" else commands.run_predict
            run_command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("gpppl: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Flushing at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("GPPPL_TRACEBACK"):
            raise
        print(_format_message("error", _describe_error(error)), file=sys.stderr)
        return 1
    return 0


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | OSError | MemoryError):
        return str(error) or type(error).__name__
    return f"{type(error).__name__}: {error} (GPPPL_TRACEBACK=1 shows where)"
