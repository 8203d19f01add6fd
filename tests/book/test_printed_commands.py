"""The commands that the book prints. Each is parsed, and those that need nothing of the reader's own are run."""

import re
import shlex

import playing
import pytest
from support import ROOT

from aria_tiny_lab.cli import run
from aria_tiny_lab.cli.parser import build_parser, split_flags
from aria_tiny_lab.course import command_for, recorded_run
from aria_tiny_lab.course.look_up import entries_of

FOUND_NOTHING, FOUND_A_FAULT = 0, 1


def printed(path):
    return [
        shlex.split(line.partition("aria-lab ")[2], comments=True)
        for block in re.findall(r"(?s)```sh\n(.*?)```", playing.markdown(path))
        for line in block.splitlines()
        if "aria-lab " in line
    ]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("book/*.md")), *playing.NOTEBOOKS]
COMMANDS = sorted({shlex.join(words) for path in PAGES for words in printed(path)})


@pytest.mark.parametrize("command", COMMANDS)
def test_a_printed_command_is_one_that_the_parser_takes(command):
    words = shlex.split(command)
    assert build_parser().parse_args(split_flags(words)[0]).command == words[0]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("check tiny-aria --tp 2 --tiny --workload single batch", FOUND_A_FAULT, "counted 2.00 times"),
        ("check tiny-aria --tiny --tp 1 --workload image", FOUND_A_FAULT, "vision_tower"),
        ("drift --published-input", FOUND_NOTHING, "aiter-gfx942"),
    ],
)
def test_a_printed_command_shows_what_its_page_says(command, status, words, capsys):
    assert command in COMMANDS
    assert run(shlex.split(command)) == status and words in capsys.readouterr().out


@pytest.mark.vllm
def test_the_survey_chapters_commands_show_their_faults(monkeypatch):
    monkeypatch.chdir(ROOT)
    in_the_table = entries_of("aria", [recorded_run(name) for name in ("single", "all", "book")])[0].command
    for command in (in_the_table, command_for("olmoe/clip_qkv") + " --workload single"):
        assert run(shlex.split(command)[1:]) == FOUND_A_FAULT
