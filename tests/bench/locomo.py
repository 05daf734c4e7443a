"""Measure relevance on LoCoMo: locomo.py locomo10.json

LoCoMo (Maharana et al., 2024; CC BY-NC 4.0) is data/locomo10.json in github.com/snap-research/locomo. Each conversation
becomes a memory with one dated note a sitting. Its authors' labels say which turns answer a question.
  ndcg    nDCG@10 over notes
  top1    the first note holds an answering turn
  answer  the text reply, with every argument at its default, holds 60% of the three-word runs of an answering turn
  chars   the length of that reply
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import mean

sys.path.extend(str(Path(__file__).resolve().parents[up]) for up in (1, 2))
from support import Memory, Server, note, paths, shows

UNANSWERABLE = 5


def write_sittings(memory, conversation):
    """Returns the note and the text of each turn, by its id."""
    turns, description = {}, f"{conversation['speaker_a']} and {conversation['speaker_b']} talk"
    for key in filter(re.compile(r"session_\d+").fullmatch, conversation):
        day = datetime.strptime(conversation[f"{key}_date_time"].partition(" on ")[2], "%d %B, %Y")
        path, lines = f"log/{day:%Y-%m-%d}-talk-{key.partition('_')[2]}.md", []
        for turn in conversation[key]:
            photo = f" [shares {turn['blip_caption']}]" if "blip_caption" in turn else ""
            lines.append(f"\n{turn['speaker']}: {turn['text']}{photo}")
            turns[turn["dia_id"]] = (path, turn["text"])
        memory.write({path: note("\n".join(lines), description=description)})
    return turns


def score(report, reply, evidence):
    relevant = {path for path, _ in evidence}
    found = [path in relevant for path in paths(report)]
    gain = sum(is_relevant / math.log2(rank) for rank, is_relevant in enumerate(found, 2))
    ideal = sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant))))
    return gain / ideal, any(found[:1]), any(shows(reply, turn) for _, turn in evidence), len(reply)


def scores(sample, mode):
    with tempfile.TemporaryDirectory() as home:
        memory = Memory(home)
        turns = write_sittings(memory, sample["conversation"])
        if mode != "keyword":
            memory.env["QMD_EMBED_MODEL"] = os.environ["QMD_EMBED_MODEL"]
            memory.run("--qmd-setup", timeout=None).check_returncode()
        with Server(memory) as server:
            for question in sample["qa"]:
                evidence = [turns[key] for key in re.findall(r"D\d+:\d+", str(question["evidence"])) if key in turns]
                if evidence and question["category"] != UNANSWERABLE:
                    report = server.search(question["question"], limit=10, mode=mode)
                    yield score(report, server.text(question["question"], mode=mode), evidence)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--conversations", type=int, default=10, help="how many, from the first")
    parser.add_argument("--mode", default="keyword", help="other modes need QMD_EMBED_MODEL to name a model file")
    options = parser.parse_args()
    samples = json.loads(options.file.read_text("utf-8"))[: options.conversations]
    rows = [row for sample in samples for row in scores(sample, options.mode)]
    summary = "{} questions  ndcg {:.3f}  top1 {:.3f}  answer {:.3f}  chars {:.0f}"
    print(summary.format(len(rows), *map(mean, zip(*rows))))


if __name__ == "__main__":
    main()
