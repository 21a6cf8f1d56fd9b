import argparse
import importlib

_ACTIONS = {
    "top": "rank hosts and ranks by how far they stand from their peers",
    "trace": "capture a job on all of its hosts at once",
    "stacks": "show where every thread of a job is now, on all of its hosts, and whether it is hung",
    "report": "explain a job from the journals of all of its hosts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module = importlib.import_module(f"{__name__}_{name}")
        module.add_arguments(action)
        action.set_defaults(act=module.run, parser=action)


def run(arguments: argparse.Namespace) -> int | None:
    status: int | None = arguments.act(arguments)
    return status
