import argparse

from profiler_daemon.errors import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a PyTorch trace, merged or not, plain or gzip")
    formats = "xplane: a log folder for XProf. parquet: tables of steps, ops and series, also of recordings"
    parser.add_argument("--format", required=True, choices=["xplane", "parquet"], help=formats)
    parser.add_argument("--step", metavar="NAME", help="for parquet, take the ranges of this name as the steps")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a folder")


def run(arguments: argparse.Namespace) -> None:
    if arguments.format == "parquet":
        from profiler_daemon.report.export_tables import export_tables

        print(*export_tables(arguments.files, arguments.output, arguments.step), sep="\n")
        return
    from profiler_daemon.formats.xplane.export import export_traces

    if arguments.step:
        arguments.parser.error("--step is for --format parquet")
    done = export_traces(arguments.files, arguments.output)
    for message in done.warnings:
        warn(message)
    print(*done.paths, sep="\n")
