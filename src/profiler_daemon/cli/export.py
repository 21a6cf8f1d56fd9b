import argparse

from profiler_daemon.errors import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a PyTorch trace, merged or not, plain or gzip")
    formats = "xplane: a log folder for XProf. parquet: tables of steps, ops and series, also of recordings. "
    formats += "pprof, folded: Python's sampled stacks"
    parser.add_argument("--format", required=True, choices=["xplane", "parquet", "pprof", "folded"], help=formats)
    parser.add_argument("--step", metavar="NAME", help="for parquet, take the ranges of this name as the steps")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a folder, or for stacks a file")


def run(arguments: argparse.Namespace) -> None:
    if arguments.format == "parquet":
        from profiler_daemon.reports.export_tables import export_tables

        print(*export_tables(arguments.files, arguments.output, arguments.step), sep="\n")
        return
    if arguments.step:
        arguments.parser.error("--step is for --format parquet")
    if arguments.format != "xplane":
        from profiler_daemon.reports.export_stacks import export_stacks

        print(export_stacks(arguments.files, arguments.output, arguments.format))
        return
    from profiler_daemon.formats.xplane.export import export_traces

    done = export_traces(arguments.files, arguments.output)
    for message in done.warnings:
        warn(message)
    print(*done.paths, sep="\n")
