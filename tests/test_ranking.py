"""Each ingredient of the ranking, shown by a memory whose best note changes when the ingredient is taken out."""

import pytest

import memfs_search
from support import filler, note, paths

PAD = "Nothing else here. Truly nothing. Still nothing. "

# weight: (the value that takes it out, query, a.md, z.md, other files). With the weight z.md comes before a.md.
INGREDIENTS = {
    "RARITY_POWER": (0, "deploy kestrel", "deploy deploy", "kestrel", {f"{n}.md": "deploy" for n in range(3)}),
    "SATURATION": (0, "kestrel", "kestrel bird bird", "kestrel kestrel", {}),
    "LENGTH_PENALTY": (0, "kestrel", f"kestrel\n{filler(50)}", "kestrel", {}),
    "ABOUT_WEIGHT": (0, "kestrel", "kestrel", note("kestrel", description="kestrel"), {}),
    "SENTENCE_WEIGHT": (0, "barn kestrel", "Kestrel here. Barn too.", "Kestrel here, barn too.", {}),
    "PASSAGE_WEIGHT": (0, "barn kestrel", f"Kestrel here. {PAD}Barn.", f"Kestrel here. Barn. {PAD}", {}),
    "COVERAGE_WEIGHT": (
        0,
        "barn kestrel",
        note("kestrel", name="kestrel"),
        f"Kestrel. {PAD}Barn.",
        dict.fromkeys(["b.md", "c.md"], "barn"),
    ),
    "PAIR_WEIGHT": (0, "red team", "team red", "red\nteam", {}),
    "STOP_PAIR_WEIGHT": (0, "flight to oslo", "to flight, oslo", "to oslo, flight", {}),
    "PHRASE_WEIGHT": (0, "red team review", "red team team review", "red team review team", {}),
    "STOP_WEIGHT": (0, "before each launch", "launch day, after", "launch day, before", {}),
    "STOP_BUDGET": (
        99,
        "when and where was my own very first visit",
        "Visit, very: my was where when",
        "Visit, first",
        {},
    ),
    "FILLER_WEIGHT": (0, "remember fresh milk", "milk, discard", "milk, remember", {}),
    "EXACT_WEIGHT": (0, "what is max_retries for", "max retries", "max_retries", {}),
    "SPLIT_WEIGHT": (0, "parseShippingLabel", "label shipping parse", "parse shipping label", {}),
    "PART_WEIGHT": (0, "retry_count retry_limit cache", "cache, other", "cache, retry", {}),
    "PREFIX_WEIGHT": (0, "auth", "auth, something else", "auth, authentication", {"b.md": "authorised"}),
    "TYPED_FORM_BOOST": (1, "universe", "university", "universe, of course", {}),
    "DATE_WEIGHT": (0, "2026/3/4", note("3 or 4", date="2026-05-09"), note("x", date="4 March 2026"), {}),
    "RECENCY_BOOST": (1, "standup", note("standup", date="2025-01-01"), note("standup moved", date="2026-01-01"), {}),
    "CORE_BOOST": (1, "tea", None, "tea please", {"MEMORY.md": "", "a/a.md": "tea"}),
    "INDEX_FILE_PENALTY": (1, "kestrel", "- [kestrel](gone.md)\n- [kestrel](lost.md)\n", f"kestrel {PAD}", {}),
    "LINK_PULL": (0, "acme", "acme", f"acme {PAD}", {"acme.md": "# Acme\nSee [[z]]."}),
    "LINK_FIT_PULL": (0, "acme founder", "acme", f"acme {PAD}", {"acme.md": "See [[a]].\n\nAcme founder: [[z]]."}),
}


@pytest.mark.parametrize("weight", INGREDIENTS)
def test_ranking_ingredient(memory, monkeypatch, weight):
    def z_wins():
        return [path[-4:] for path in paths(memory.search_here(query)) if path[-4:] in ("a.md", "z.md")][0] == "z.md"

    neutral, query, loser, winner, others = INGREDIENTS[weight]
    memory.write({"z.md": winner, **({"a.md": loser} if loser else {}), **others})
    assert z_wins()
    monkeypatch.setattr(memfs_search, weight, neutral)
    assert not z_wins()


TAIL = ", and some more words to fill the line."
KEYS = "\n# Rest\nA key." * 15
SECTIONS = f"# More\nCode, lock{TAIL}\n" * 14


def rivals(line, count=14):
    return "".join(f"{line} {number}, and some more words to fill the line.\n\n" for number in range(count))


# weight: (the value that takes it out, query, the note). With the weight the snippet holds ANSWER.
SNIPPET_INGREDIENTS = {
    "BOUND_CARRY": (0, "flush cache", f"To flush the cache:\n\n```\nANSWER\n```\n{rivals('Flush')}"),
    "FORWARD_CARRY": (0, "lock code", f"{rivals('Lock')}I set the lock code. It is ANSWER, as it was the year before."),
    "BACKWARD_CARRY": (
        0,
        "lock code",
        f"{rivals('Lock')}It is ANSWER, as it was the year before. That is the lock code.",
    ),
    "PARAGRAPH_CARRY": (0, "lock code", f"{rivals('Other')}The lock code.\n\nANSWER.\n\n{rivals('Other')}"),
    "OWN_WORTH_SHARE": (0, "key lock code", f"{SECTIONS}# End\nCode, lock, key.\n\nCode, lock ANSWER{TAIL}{KEYS}"),
    "REPEAT_POWER": (0, "lock bike", f"{rivals('Lock')}{rivals('Other', 2)}Bike ANSWER{TAIL}"),
    "LINK_LINE_WEIGHT": (1, "lock", f"{rivals('- [lock](x.md)')}# More\nLock ANSWER{TAIL}"),
    "OPENING_BOOST": (0, "lock code", note(f"Lock ANSWER{TAIL}\n{filler(20)}{SECTIONS}", name="lock code")),
}


@pytest.mark.parametrize("weight", SNIPPET_INGREDIENTS)
def test_snippet_ingredient(memory, monkeypatch, weight):
    neutral, query, text = SNIPPET_INGREDIENTS[weight]
    assert "ANSWER" in memory.write({"a.md": text}).search_here(query)["results"][0]["snippet"]
    monkeypatch.setattr(memfs_search, weight, neutral)
    assert "ANSWER" not in memory.search_here(query)["results"][0]["snippet"]


def test_an_index_file_does_not_beat_the_note_it_points_to(memory):
    memory.write({"MEMORY.md": "- [Kestrel nest](birds/z.md): where the kestrel nest is\n", "birds/z.md": "A nest."})
    assert memory.find("kestrel nest") == ["birds/z.md", "MEMORY.md"]


def test_a_quoted_phrase_comes_first_even_in_a_large_memory(memory):
    memory.write({f"team-red-{n}.md": "team red, concert" for n in range(80)})
    memory.write({"z.md": f"{filler(90)}the red\nteam", "who.md": "The Who"})
    assert memory.find("concert “red team”")[0] == "z.md" and memory.find('"the who" concert')[0] == "who.md"


def test_ties_break_by_core_then_date_then_path_however_many_there_are(memory):
    memory.write({f"log/2026-01-{day:02}-{copy}.md": "tea" for day in range(1, 29) for copy in "ab"})
    memory.write({"system/2026-01-28-c.md": "tea"})
    assert memory.find("tea", limit=3) == ["system/2026-01-28-c.md", "log/2026-01-28-a.md", "log/2026-01-28-b.md"]


@pytest.mark.parametrize("unit", ["👩‍👩‍👧", "e\u0301\u0323", "कि", "👍🏽"])
def test_a_snippet_is_the_files_own_text_and_splits_no_character(memory, unit):
    text = f"x{unit * 400} kestrel {unit * 400}"
    snippet = memory.write({"a.md": text}).search("kestrel")["results"][0]["snippet"]
    assert len(snippet) <= 600 and snippet in text and snippet.replace(unit, "").strip() == "kestrel"


@pytest.mark.parametrize(("runner_up", "doubt", "winner"), [(9, 0, "z"), (5, 0, "a"), (5, 0.7, "z")])
def test_vectors_settle_close_calls_and_doubtful_ones(runner_up, doubt, winner):
    def hit(path, score=0):
        return memfs_search.Hit(memfs_search.Candidate(0, path, False, "", "", False, False, None), {}, {}, 0, score)

    fused = memfs_search.fuse([hit("a", 10), hit("z", runner_up)], [hit("z")], doubt)
    assert max(fused, key=lambda hit: hit.score).candidate.path == winner


def test_links_are_followed_from_a_hit_whose_body_holds_only_a_stop_word(memory):
    memory.write({f"{n}.md": note("x", name="kestrel") for n in range(25)})
    memory.write({"system/z.md": note(f"See [[1]] again.\n{filler(90)}", name="kestrel")})
    assert memory.find("again kestrel", limit=50)[0] == "system/z.md"
