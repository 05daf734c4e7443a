"""One call gives a short reply with the answer in it, and a miss says so."""

import os
import subprocess

import pytest

from support import Server, filler, note, paths

FACTS = {
    "human.md": note("The user prefers tea, and works from Lisbon.", description="The user"),
    "car.md": note("The sedan needs new tyres before winter.", description="Transport"),
    "trip.md": "Ines flies to Ireland in March.",
}


def test_other_wordings_find_what_the_query_does_not(server, memory):
    memory.write(FACTS)
    assert server.find("automobile wheels") == []
    report = server.search("automobile wheels", also=["sedan tyres", "vehicle"])
    assert (paths(report), report["match"]) == (["car.md"], "weak") and report["lacks"] == ["automobile", "wheels"]
    assert memory.run("wheels", "--also", "tyres", "--also", "x", "--files-only").stdout == "car.md\n"


def test_the_query_outweighs_one_other_wording_and_only_it_is_corrected(server, memory):
    memory.write({"a.md": "falcon", "z.md": "kestrel"})
    assert server.find("kestrel", also="falcon") == ["z.md", "a.md"]
    assert server.find("walrus", also="kestrle") == []


def test_history_takes_other_wordings(memory):
    memory.init().commit(FACTS)
    memory.commit({"car.md": None})
    assert memory.find("automobile", also="sedan", action="history") == ["car.md"]


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize(
    ("query", "match"),
    [
        ("where does the user work", "strong"),
        ("what is the user allergic to", "weak"),
        ('"new winter" tyres sedan', "weak"),
        ('"new tyres"', "strong"),
        ("Iceland", "weak"),
        ("walrus", "none"),
    ],
)
def test_the_verdict_does_not_depend_on_the_size_of_the_memory(server, memory, others, query, match):
    memory.write(FACTS | {f"log/{n}.md": filler(3) for n in range(others)})
    assert server.search(query)["match"] == match
    assert server.text(query).startswith({"strong": "Strong match", "weak": "Weak match", "none": "No matches."}[match])


def test_a_weak_reply_is_short_and_says_what_is_missing_and_what_to_try(server, memory):
    memory.write({f"{n}.md": "The user did a chore.\n" * 200 for n in range(20)})
    text = server.text("what is the user allergic to")
    verdict = text.partition("\n")[0]
    assert "Found nowhere: allergic." in verdict and "also" in verdict and "1. 0.md" in text and len(text) < 1300


def test_advice_names_only_what_would_help(server, memory):
    assert server.text("walrus", also="seal") == "No matches. Found nowhere: walrus."
    memory.init().commit({"a.txt": "walrus", "b.mdx": "walrus"})
    assert server.text("walrus", also="seal").endswith(
        "Try: assets (2 other files); history, for deleted or overwritten text."
    )
    assert memory.json("--status")["other_files"] == 2


def test_a_correction_is_on_the_first_line_and_nowhere_else(server, memory):
    memory.write(FACTS)
    verdict, _, rest = server.text("Iceland").partition("\n")
    assert '"iceland" occurs nowhere; searched for "ireland"' in verdict and "iceland" not in rest


def test_a_miss_caused_by_a_filter_counts_the_files_outside_it(server, memory):
    memory.write({"a/1.md": "tea", "a/2.md": "tea", "b/3.md": "coffee"})
    assert "without path (2 matching files)" in server.text("tea", path="b")
    assert "without path (2 matching files)" in server.text("tea", path="b", exact=True)
    assert "without path" not in server.text("walrus", path="b")


def test_total_counts_the_files_that_hold_every_word(server, memory):
    memory.write({f"both/{n}.md": "red kestrel" for n in range(30)} | {f"one/{n}.md": "kestrel" for n in range(9)})
    memory.write({"long.md": f"red\n{filler(1200)}kestrel"})
    assert server.search("the red kestrel")["total"] == 31
    assert server.search("red kestrel", path="both")["total"] == 30
    assert server.search("red kestrel", path="one")["total"] == 0
    assert " of 31 files" in server.text("red kestrel").partition("\n")[0]


def test_paths_alone_keep_the_verdict_as_a_warning(memory):
    done = memory.write(FACTS).run("user", "allergic", "--files-only")
    assert done.stdout == "human.md\n" and done.stderr.startswith("Warning: Weak match")
    assert memory.run("sedan", "--files-only").stderr == ""
    assert memory.search("user allergic", files_only=True)["match"] == "weak"


@pytest.fixture
def lopsided(memory):
    memory.write({f"{n}.md": f"{filler(50)}A barn.\n{filler(50)}" for n in range(9)})
    return memory.write({"best.md": f"{filler(50)}The kestrel nests in the barn.\n{filler(50)}"})


def test_the_likely_result_gets_the_budget_and_low_ones_a_line(server, lopsided):
    text = server.text("kestrel barn")
    assert len(text) < 1500 and "score" not in text
    assert text.split("\n")[-1].startswith("2. ")
    first, *low = server.search("kestrel barn")["results"]
    assert len(low) == 7 and all("A barn." in result["snippet"] for result in low)
    assert len(first["snippet"]) > len(low[0]["snippet"])


def test_a_limit_buys_lines_but_no_text(server, lopsided):
    plain, longer = server.text("kestrel barn"), server.text("kestrel barn", limit=6)
    added = longer.partition("\n")[2].removeprefix(plain.partition("\n")[2])
    assert [line[:2] for line in added.strip().split("\n")] == ["3.", "4.", "5.", "6."]
    assert all(len(result["snippet"]) > 600 for result in server.search("kestrel barn", limit=6)["results"])


def test_a_short_note_or_a_section_is_shown_whole_and_marked(server, memory):
    section = "## Birds\nThe kestrel nests here.\n\nIt hunts mice.\n\nIt leaves in autumn."
    memory.write({"a.md": section})
    assert "whole note)" in server.text("kestrel") and server.search("kestrel")["results"][0]["snippet"] == section
    memory.write({"a.md": f"## Plants\n{filler(90)}{section}\n## Chores\n{filler(90)}"})
    [result] = server.search("kestrel")["results"]
    assert section in result["snippet"] and ("whole" in result) == (result["snippet"] == section)
    memory.write({"a.md": f"{filler(90)}## Plants\n{filler(3)}{section}"})
    assert server.search("kestrel hunts")["results"][0]["whole"] == "section"
    text = server.text("kestrel")
    assert text.count("Birds") == 1 and all(map(str.strip, text.split("\n")))


@pytest.mark.parametrize("lines", [100, 1500])
def test_matching_lines_that_are_not_shown_are_counted(server, memory, lines):
    memory.write({"a.md": "".join(f"Kestrel number {n}. A kestrel indeed.\n{filler(8)}" for n in range(lines))})
    [result] = server.search("kestrel")["results"]
    shown = {line for line in result["snippet"].split("\n") if "estrel" in line}
    assert result["more_lines"] == lines - len(shown)


def test_short_facts_are_not_crowded_out_by_the_long_paragraphs_after_them(server, memory):
    foods = ["walnuts", "eggs", "kiwi", "shellfish", "celery", "sesame"]
    memory.write({"a.md": "".join(f"## Guest\n\nAllergic to {food}.\n\n{filler(300)}\n\n" for food in foods)})
    text = server.text("allergic")
    assert [food for food in foods if food in text] == foods


def test_a_long_note_shows_what_matches_far_apart(server, memory):
    memory.write({"a.md": f"The gate code is 4471.\n{filler(1000)}The gate code is 9035.\n{filler(500)}"})
    snippet = server.search("gate code")["results"][0]["snippet"]
    assert 0 <= snippet.index("4471") < snippet.index("9035")


@pytest.mark.parametrize("budget", [200, 400, 900])
def test_max_chars_is_the_same_budget_made_smaller(server, lopsided, budget):
    text = server.text("kestrel barn", max_chars=budget)
    assert len(text) <= budget and "kestrel nests" in text and text.startswith("Strong match")


def updated(searcher):
    return {result["path"]: result["updated"] for result in searcher.search("tea")["results"]}


@pytest.mark.parametrize("setting", ["core.autocrlf=false", "core.autocrlf=true", "sha256"])
def test_a_result_says_when_its_note_last_changed(server, memory, setting):
    memory.git("init", *["--object-format=sha256"] * (setting == "sha256"))
    memory.identify("Ada").git("config", *(setting.split("=") if "=" in setting else ["a.b", "c"]))
    memory.commit({"a.md": "tea\r\n", "b.md": "tea\n"}, date="2024-01-05")
    memory.commit({"b.md": "tea too\n"}, date="2024-02-05")
    assert updated(server) == {"a.md": "2024-01-05", "b.md": "2024-02-05"} and "(edited 2024-02-05" in server.text(
        "tea"
    )
    memory.write({"b.md": "tea\n", "c.md": "tea"})
    for name in ("b.md", "c.md"):
        os.utime(memory.root / name, (1741176000, 1741176000))
    assert updated(server) == {"a.md": "2024-01-05", "b.md": "2025-03-05", "c.md": "2025-03-05"}
    memory.git("checkout", "b.md")
    memory.commit({}, date="2024-06-05")
    assert updated(server) == updated(memory) == {"a.md": "2024-01-05", "b.md": "2024-02-05", "c.md": "2024-06-05"}


def test_a_warm_call_starts_no_process_even_after_an_edit(memory):
    memory.init().commit({"a.md": "tea", "b.md": "tea"}, date="2024-01-05")
    memory.search("tea")
    subprocess.run(["git", "status"], cwd=memory.root, env=memory.env, capture_output=True)
    (memory.home / "sitecustomize.py").write_text("import subprocess; subprocess.Popen = None")
    memory.env["PYTHONPATH"] = str(memory.home)
    with Server(memory.write({"b.md": "more tea"})) as server:
        assert updated(server)["a.md"] == "2024-01-05" and server.find("tea", since="7d") == ["b.md"]


@pytest.mark.parametrize("verb", ["hadn't", "hasn't", "haven't", "weren't", "wouldn't", "didn't"])
def test_a_negated_auxiliary_is_no_missing_word(memory, verb):
    report = memory.write({"a.md": "The kestrel nested."}).search(f"why {verb} the kestrel nested")
    assert (report["match"], report["unknown_words"]) == ("strong", [])


def test_spaces_after_the_frontmatter_marks_do_not_open_the_snippet(memory):
    memory.write({"a.md": "--- \ntype: pet\n--- \nA lurcher.\n"})
    assert memory.search("lurcher")["results"][0]["snippet"] == "type: pet\nA lurcher."
