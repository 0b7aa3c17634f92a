"""Runs for the tests of the report and of `baton show`, each made once in a process."""

import json
import re
import shutil

import pytest

from tests.support.in_process import Commands
from tests.support.project import HELD_OUT, OFFLINE, STORED, Project
from tests.support.steps import LABELLED, write_steps

# Each would act, in a page, a terminal, rich's markup or a spreadsheet.
ACTING = (
    "</script><script>window.hit=1</script>",
    "<!-- <script>",
    "<img src=x onerror='window.hit=1'>",
    "[/bold] [red]x :smile:",
    "\x1b[2J\x1b]0;title\x07\rover\u202e",
    "=1+1",
)
INERT = (*ACTING[:4], r"\x1b[2J\x1b]0;title\x07\rover\u202e", ACTING[5])
ODD_SCORER, ODD_RUN = "<b>%{y}&amp;[bold]:smile:", "<i>odd&amp;[red]"

_LENGTH = "\ndef size(completions, **columns):\n    return [len(text) for text in completions]\n"
_TWO_SCORERS = (
    "score.scorers=[{kind: python, function: 'rewards.py:vowels'}, "
    "{kind: python, function: 'rewards.py:size', eval_only: true}]"
)
_FEW = "data.prompts_per_iteration=4"
_SETTINGS = {
    "online": (*HELD_OUT, _TWO_SCORERS, "iterations=3", "retention={last: 1, states: 1, best: 0}"),
    "grpo": (*HELD_OUT, "train.algorithm=grpo", "iterations=2", "staleness=1"),
    "pairs": (*OFFLINE, "data.eval_share=0.1", "iterations=2"),
    "sft": (*OFFLINE, "data.train=chats.jsonl", "data.chat_template=auto", "train.algorithm=sft", _FEW),
    "reward": (*OFFLINE, "train.algorithm=reward_model", "data.eval_share=0.1"),
    "prm": (*LABELLED, "data.eval_share=0.3", "iterations=2", "train.epochs=3"),
    "stepwise": (
        *STORED,
        "data.train=solutions.jsonl",
        "train=null",
        "score.scorers=[{kind: prm, model: prm}]",
        _FEW,
    ),
    "sampled": ("score=null", "train=null", _FEW),
    ODD_RUN: (
        *STORED,
        "data.train=acting.jsonl",
        "data.prompts_per_iteration=null",
        "data.eval=acting_eval.jsonl",
        "train=null",
        "build={}",
        f"score.scorers=[{{kind: python, function: 'rewards.py:size', name: '{ODD_SCORER}'}}]",
    ),
}


class Watched:
    def __init__(self, folder, model):
        self.project, self.outputs = Project(folder, model), {}
        project = self.project
        project.write("rewards.py", (folder / "rewards.py").read_text() + _LENGTH)
        solutions = [
            {"prompt": row["prompt"], "completions": ["\n\n".join(row["completions"])]}
            for row in write_steps(project)
        ]
        project.write_rows("solutions.jsonl", solutions)
        turns = [[("user", f"say {word}"), ("assistant", word)] for word in ("one", "two", "six", "ten")]
        project.write_rows(
            "chats.jsonl",
            [{"messages": [{"role": role, "content": text} for role, text in own]} for own in turns],
        )
        for name, mark in (("acting.jsonl", "say"), ("acting_eval.jsonl", "try")):
            project.write_rows(
                name, [{"prompt": f"{mark} {text}", "completions": [text, "a"]} for text in ACTING]
            )

    def __call__(self, name):
        """The run's directory, which no test may change."""
        if name not in self.outputs:
            if name == "stepwise":
                self("prm")
            with pytest.MonkeyPatch.context() as patch:
                self.outputs[name] = Commands(self.project, patch).run(*_SETTINGS[name], f"run_dir='{name}'")
        return self.project.folder / name

    def copy(self, name, folder):
        return shutil.copytree(self(name), folder / name)


_made = {}


def shared_runs(tmp_path_factory, model):
    """Each test file makes this its fixture `watched`."""
    if not _made:
        _made["runs"] = Watched(tmp_path_factory.mktemp("watched"), model)
    return _made["runs"]


class Page:
    """A report's markup, and the data that its scripts draw."""

    def __init__(self, content):
        self.markup, _, rest = content.decode().partition('<script id="data" type="application/json">')
        self.json = rest.partition("</script>")[0]
        self.data = json.loads(self.json)
        self.charts = {chart["title"]: chart for chart in self.data["charts"]}

    def values(self, title, name="", key="y", run=0):
        (series,) = (one for one in self.charts[title]["series"] if (one["name"], one["run"]) == (name, run))
        return [point[key] for point in series["points"]]

    @property
    def state(self):
        return re.search(r'class="state (\w+)"', self.markup)[1]


def page_of(run_dir):
    return Page((run_dir / "report.html").read_bytes())
