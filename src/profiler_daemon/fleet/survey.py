"""The fleet as Prometheus has it: ranks and hosts by their distance from their peers, and who does not report."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_daemon.errors import ProfilerError, printable
from profiler_daemon.fleet.figures import HOST_FIGURES, RANK_PARTS, queries
from profiler_daemon.fleet.outliers import Standing, compare
from profiler_daemon.fleet.prometheus import Prometheus, Sample
from profiler_daemon.fleet.stragglers import compare_ranks, leading
from profiler_daemon.units import format_duration

Answers = Mapping[str, list[Sample]]


class _Rank(NamedTuple):
    """Its fields are the labels."""

    job_id: str
    rank: str
    instance: str
    pid: str


class Row(NamedTuple):
    host: str
    figure: str  # The leading one.
    figures: dict[str, Standing]
    job_id: str = ""
    rank: str = ""
    step_seconds: float | None = None

    @property
    def standing(self) -> Standing:
        return self.figures[self.figure]


@dataclass
class Survey:
    time: float
    reporting: int = 0
    ranks: list[Row] = field(default_factory=list)
    hosts: list[Row] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # Each host's state: down, gone or foreign.
    notes: list[str] = field(default_factory=list)


def take(prometheus: Prometheus, window: int, lookback: int, job_id: str | None) -> Survey:
    now = prometheus.now()
    answers = prometheus.query_all(queries(window, lookback, job_id), now)
    past = format_duration(max(window, lookback))
    if not answers["known"]:
        raise ProfilerError(
            f"{prometheus.url} has no series of profiler-daemon from the last {past}. Set prometheus.listen in "
            f"the daemons' config, add them as targets, and see {prometheus.url}/targets."
        )
    if job_id is not None and not answers["job_hosts"]:
        raise ProfilerError(
            f'no rank of job "{printable(job_id)}" has reported in the last {past}. A job needs '
            "profiler_daemon.attach(). Leave out --job to see those that report."
        )
    survey = read(answers, now, format_duration(window))
    survey.notes += [f"Prometheus warns: {warning}" for warning in sorted(prometheus.warnings)]
    return survey


def read(answers: Answers, now: float, window: str) -> Survey:
    reporting = set(_by_host(answers["reporting"]))
    missing = _missing(answers, reporting)
    if "job_hosts" in answers:
        chosen = _by_host(answers["job_hosts"])
        reporting.intersection_update(chosen)
        missing = {host: state for host, state in missing.items() if host in chosen}
    survey = Survey(now, len(reporting), missing=missing)
    survey.hosts = _ordered(_hosts(answers, reporting))
    survey.ranks = _ordered(_ranks(answers, window, survey.notes))
    if survey.ranks and not any(row.standing.stands_out for row in survey.ranks):
        survey.notes.append(
            "A rank that is late because it sleeps looks like those that wait for it. `fleet trace` can tell."
        )
    if reporting and not any(answers[name] for name in ("steps", "cpu_steal")):
        survey.notes.append(f"No host has been scraped twice in {window}, as a rate needs. Try a longer --window.")
    return survey


def _by_host(samples: list[Sample]) -> dict[str, float]:
    return {labels.get("instance", ""): value for labels, value in samples}


def _by_rank(samples: list[Sample]) -> dict[_Rank, float]:
    return {_Rank(*(labels.get(name, "") for name in _Rank._fields)): value for labels, value in samples}


def _ordered(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row.standing.distance, row.job_id, len(row.rank), row.rank, row.host))


def _missing(answers: Answers, reporting: set[str]) -> dict[str, str]:
    known = _by_host(answers["known"])
    missing = {host: "gone" for host in known if host not in reporting}
    targets = [(labels.get("job"), labels.get("instance", ""), is_up) for labels, is_up in answers["targets"]]
    ours = Counter(labels.get("job") for labels, _ in answers["known"])
    others = Counter(job for job, host, is_up in targets if is_up and host not in known)
    for job, host, is_up in targets:
        # A target that never answered is taken for ours unless its scrape job is mostly of other exporters.
        if host in missing or (not is_up and host not in known and ours[job] > others[job]):
            missing[host] = "foreign" if is_up else "down"
    return dict(sorted(missing.items()))


def _hosts(answers: Answers, reporting: set[str]) -> list[Row]:
    found: dict[str, dict[str, Standing]] = defaultdict(dict)
    for name, figure in HOST_FIGURES.items():
        values = {host: value for host, value in _by_host(answers[name]).items() if host in reporting}
        for host, standing in compare(values, figure.floor).items():
            found[host][name] = standing
    return [Row(host, leading(figures), figures) for host, figures in found.items()]


def _ranks(answers: Answers, window: str, notes: list[str]) -> list[Row]:
    rates = {part: _by_rank(answers[part]) for part in RANK_PARTS} | {"step": _by_rank(answers["step_seconds"])}
    gpu_hosts = _by_host(answers["busy_gpu"])
    jobs: dict[str, dict[_Rank, dict[str, float]]] = defaultdict(dict)
    stalled: Counter[str] = Counter()
    for key, steps in _by_rank(answers["steps"]).items():
        if steps > 0 and key in rates["step"]:
            jobs[key.job_id][key] = {part: values[key] / steps for part, values in rates.items() if key in values}
        else:
            stalled[key.job_id] += 1
    for job_id, count in sorted(stalled.items()):
        notes.append(f"{_job(job_id)}: {count:,} rank{'s' * (count > 1)} ended no step in {window}.")
    rows = []
    for job_id, members in sorted(jobs.items()):
        ranks = {key: times for key, times in members.items() if key.rank}
        if len(members) > 1 and (count := len(members) - len(ranks)):
            which = f"{count:,} processes have" if count > 1 else "1 process has"
            notes.append(f"{_job(job_id)}: {which} no rank, and so no peers.")
        if len({key.rank for key in ranks}) < len(ranks):
            notes.append(f"{_job(job_id)}: not compared, as the ranks repeat. Give each job an id.")
            continue
        if not ranks:
            continue
        figures = compare_ranks(ranks, uses_gpus=any(key.instance in gpu_hosts for key in ranks))
        for key, times in ranks.items():
            if own := {name: standings[key] for name, standings in figures.items() if key in standings}:
                rows.append(Row(key.instance, leading(own), own, job_id, key.rank, times["step"]))
    return rows


def _job(job_id: str) -> str:
    return f"Job {job_id}" if job_id else "Jobs with no id"
