import argparse
import re

from profiler_daemon import api
from profiler_daemon.cli import common, reporting

SLOWER = 4  # The exit status.


@common.argument
def _percentage(text: str) -> float:
    if not (found := re.fullmatch(r"\+?([0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}) *%", text.strip())):
        raise ValueError(f'"{text}" is not a percentage. Write it as 5% or 2.5%')
    return float(found[1]) / 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a trace, a recording, a table of steps, a folder of them, or a job's id"
    parser.add_argument("before", metavar="A", help=f"before the change: {kinds}")
    parser.add_argument("after", metavar="B", help="after it")
    parser.add_argument(
        "--fail-above", metavar="N%", type=_percentage, help=f"exit with {SLOWER} if B is slower by more than this"
    )
    reporting.add_step(parser)
    reporting.add_views(parser)
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    reporting.check_page(arguments)
    found = api.compare(arguments.before, arguments.after, step=arguments.step, socket=arguments.socket)
    status, limit = reporting.show(found, arguments), arguments.fail_above
    if limit is not None and found.verdict == "slower" and found.change > limit:
        common.say(f"B is slower by {found.change:.1%}, which is above the limit of {100 * limit:g}%.")
        return SLOWER
    if limit is not None and found.verdict == "same" and found.too_few_steps:
        common.say("warning: the limit could not be checked, since there are too few steps to tell.")
    return status
