"""The manual's pages, and the code and links in them.

A page's `python` blocks run in order as one script. The line `<!-- snippets: 2 ranks -->` runs it
under mpirun, and `<!-- snippets: peers -->` moves it to tests/peers, for torch or a download.
A `py` block is a fragment, whose syntax alone is checked.
"""

import re
import subprocess
import sys
from typing import NamedTuple

from tests.support.mpi import ROOT, environment, mpirun

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    line: int


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self.prose = _FENCED.sub("", self.text)
        self.marks = [
            mark.strip()
            for marks in re.findall(r"<!-- snippets:(.*?)-->", self.prose)
            for mark in marks.split(",")
        ]

    def __repr__(self):
        return self.path.name

    def blocks(self, *languages):
        return [
            Block(
                found[2],
                re.sub(f"(?m)^{found[1]}", "", found[3]),
                self.text.count("\n", 0, found.start(3)) + 1,
            )
            for found in _FENCED.finditer(self.text)
            if found[2] in languages
        ]

    def script(self):
        """The snippets, each on the lines that it has on the page, for tracebacks to point at."""
        script = ""
        for block in self.blocks("python"):
            script += "\n" * (block.line - 1 - script.count("\n")) + block.text
        return script

    def run(self, folder):
        """Run the snippets in an empty folder, as a reader would."""
        script, work = folder / f"{self.path.stem}_md.py", folder / "work"
        script.write_text(self.script(), encoding="utf-8")
        work.mkdir()
        for mark in self.marks:
            if ranks := re.fullmatch(r"(\d+) ranks", mark):
                mpirun(int(ranks[1]), script, cwd=work)
                return
        done = subprocess.run(
            [sys.executable, script], cwd=work, env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def anchors(self):
        """Those that GitHub gives the headings."""
        titles = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    def links(self):
        without_code = re.sub(r"`[^`]*`", "", self.prose)
        return re.findall(r"\]\(([^)\s]+)", without_code)


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def with_snippets(*, peers):
    return [page for page in PAGES if page.blocks("python") and ("peers" in page.marks) == peers]
