"""Floors on a labelled memory, so that a change which harms relevance, the verdict or recall fails here."""

import json
import shutil
from statistics import mean

import pytest

import memfs_search
from support import PROJECT, paths, shows

HOUSEHOLD = PROJECT / "tests/household"


def labelled(name):
    return [json.loads(line) for line in (HOUSEHOLD / name).read_text("utf-8").splitlines()]


@pytest.fixture
def household(memory):
    shutil.copytree(HOUSEHOLD / "memory", memory.root, dirs_exist_ok=True)
    return memory


def test_search_finds_the_answer_in_a_short_reply_and_knows_when_it_has_not(household, server):
    calls = [(need, server.search(**need["call"]), server.text(**need["call"])) for need in labelled("queries.jsonl")]
    answerable = [call for call in calls if call[0]["relevant"]]
    misses = [(report, text) for need, report, text in calls if not need["relevant"]]
    found = [report for need, report, _ in answerable if set(paths(report)[:3]) & set(need["relevant"])]
    assert mean(paths(report)[0] in need["relevant"] for need, report, _ in answerable) >= 0.9
    assert mean(any(shows(text, evidence) for evidence in need["evidence"]) for need, _, text in answerable) >= 0.95
    assert mean(len(text) for *_, text in calls) <= 950
    assert mean(report["match"] != "strong" for report, _ in misses) >= 0.85
    assert mean(report["match"] != "strong" for report in found) <= 0.4
    assert mean(len(text) for report, text in misses if report["match"] == "weak") < 800


def test_recall_helps_often_and_is_seldom_noise(household):
    household.write(dict.fromkeys(["MEMORY.md", "human.md", "persona.md"]))  # which are in the prompt
    space = household.session().workspace(memfs_search.Memory(str(household.root), "test"))
    turns = [
        (turn["relevant"], memfs_search.recall(space, turn["text"], "").notice) for turn in labelled("turns.jsonl")
    ]
    helped = [any(f" {path}:" in notice for path in relevant) for relevant, notice in turns if relevant]
    assert mean(helped) >= 0.4
    assert mean(bool(notice) for relevant, notice in turns if not relevant) <= 0.04
    assert sum(helped) / sum(bool(notice) for _, notice in turns) >= 0.7
