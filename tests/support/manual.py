"""The manual's pages, and the commands in them.

A comment on the line before a block, or after inline code on its line, says more about its commands:

    <!-- not run: it needs a GPU -->     They are only parsed. The reason is required
    <!-- exit status: 4 -->              The last one ends with this status, and not 0
    <!-- prints: Waiting on a socket --> The last one's stdout or stderr holds this text
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKERS = ("not run", "exit status", "prints")

_BLOCK = re.compile(r"^((?:<!--.*-->\n+)*) *```(\w*)\n((?s:.*?))^ *```$", re.MULTILINE)
_COMMENT = re.compile(r"<!-- *(.*?) *-->")
_PROGRAM = re.compile(r"(?<![\w.-])(profiler-daemon|python3? -m profiler_daemon) +(?=[a-z-])")
# What may stand before the program: a prompt or a CI step's key, variables, sudo, and a path.
_BEFORE = re.compile(r"(^ *(\$ |-? *run: |- )?|[;&|] *)(\w+=\S+ +)*(sudo +)?(\S*/)?$")


class Command(NamedTuple):
    page: Path
    words: tuple[str, ...]  # After the program's name.
    markers: dict[str, str]
    is_inline: bool

    def __str__(self):
        return f"{name_of(self.page)}: {shlex.join(self.words)}"


def name_of(page):
    return str(page.relative_to(ROOT)) if page.is_relative_to(ROOT) else page.name


def blocks(page, language):
    return [text for _, kind, text in _BLOCK.findall((ROOT / page).read_text()) if kind == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def code_in(text):
    """Its pieces of inline code."""
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", text)]


def markers_in(text):
    return {key: value.strip() for key, _, value in (each.partition(":") for each in _COMMENT.findall(text))}


def commands(page):
    """Those of its blocks in order, and then those in its text."""
    found = []
    for comments, language, text in _BLOCK.findall(page.read_text()):
        lines = text.replace("\\\n", " ").splitlines() if language != "python" else []
        typed = [line for line in lines if line.startswith("$ ")]
        if typed or language in ("console", "text"):  # The other lines are output.
            lines = typed
        in_block, markers = [words for line in lines for words in _words(line)], markers_in(comments)
        for_all = {key: value for key, value in markers.items() if key == "not run"}
        found += [Command(page, words, for_all, False) for words in in_block[:-1]]
        found += [Command(page, words, markers, False) for words in in_block[-1:]]
    for match in re.finditer(r"`([^`]+)`(?=(.*))", prose(page)):
        found += [Command(page, words, markers_in(match[2]), True) for words in _words(" ".join(match[1].split()))]
    return found


def _words(line):
    for match in _PROGRAM.finditer(line):
        if _BEFORE.search(line[: match.start()]):
            reader = shlex.shlex(line[match.end() :], posix=True, punctuation_chars=True)
            reader.whitespace_split, words = True, []
            for word in reader:
                if not word.strip("();<>|&"):
                    break
                words.append(word)
            yield tuple(words)
