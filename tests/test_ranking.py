"""Each ingredient of the ranking, shown by a memory whose best note changes when the ingredient is taken out."""

import random

import pytest

import memfs_search
from support import filler, note, paths

PAD = "Nothing else here. Truly nothing. Still nothing. "
SECTION = "## A\nkestrel\n"

# weight: (the value that takes it out, query, a.md, z.md, other files). With the weight z.md comes before a.md.
INGREDIENTS = {
    "RARITY_POWER": (0, "deploy kestrel", "deploy", "kestrel, say", {f"{n}.md": f"deploy {n}" for n in range(3)}),
    "SATURATION": (0, "kestrel", SECTION * 2 + "# A\nbird", SECTION * 3, {}),
    "LENGTH_PENALTY": (0, "kestrel", f"{SECTION * 3}{filler(90)}", SECTION * 2, {}),
    "METADATA_WEIGHT": (0, "kestrel", "kestrel", "# Kestrel nest\nHigh up.", {}),
    "PASSAGE_WEIGHT": (0, "barn kestrel", f"Kestrel.\n{filler(9)}Barn.", f"Kestrel.\nBarn.\n{filler(9)}", {}),
    "SECOND_PASSAGE_SHARE": (
        0,
        "barn kestrel",
        f"## A\nKestrel. Barn.\n{SECTION}## A\nBarn.",
        "## A\nKestrel. Barn.\n## A\nKestrel. Barn.\n## A\nNothing at all.",
        {},
    ),
    "RARE_FORM_BONUS": (
        0,
        "importer",
        "# Import\nImport it. Import.",
        f"Our importer.\n{filler(200)}",
        {f"{n}.md": "x" for n in range(30)},
    ),
    "JOINED": (0, "tooth brush", "brush", "toothbrush", {}),
    "NAME": (0, "phase 2", "# On phase 2\nAfter phase 2, rest.", "# Phase 2\n" + filler(40), {}),
    "PAIR": (0, "red team", "team red", "red\nteam", {}),
    "NEARBY": (0, "trip to Oslo", "trip, and then far off Oslo", "Oslo trip, and then far off again", {}),
    "IDENTIFIER": (0, "what is --force for", "force", "--force", {}),
    "SEQUENCE": (0, "parseShippingLabel", "label shipping parse", "parse shipping label", {}),
    "PART": (0, "retry_count retry_limit cache", "cache, other", "cache, retry", {}),
    "PREFIX": (0, "книга key", "key", "key, книгами", {"b.md": "книга"}),
    "TYPED": (0, "universe", "university", "universe, of course", {}),
    "DATE": (0, "2026/3/4", note("3 or 4", date="2026-05-09"), note("x", date="4 March 2026"), {}),
    "ASIDE_SHARE": (1, "rent", "- Rent:", "The rent is 900 a month.", {}),
    "RETIRED_SHARE": (1, "rent", note("Rent is 5.", status="superseded"), f"The rent is 900. {PAD}", {}),
    "ECHO_SHARE": (1, "rent", "Pay rent.", "The rent is 900.", {"b.md": "Pay rent.", "c.md": "Pay rent."}),
    "CORE_BOOST": (1, "tea", None, "tea please", {"MEMORY.md": "", "a/a.md": "tea"}),
    "LINK_PULL": (0, "Acme", "acme", f"acme {PAD}", {"acme.md": "# Acme\nSee [[z]]."}),
}


def take_out(monkeypatch, name, neutral):
    weight = getattr(memfs_search, name)
    is_kind = isinstance(weight, memfs_search.MatchType)
    monkeypatch.setattr(memfs_search, name, weight._replace(weight=neutral) if is_kind else neutral)


@pytest.mark.parametrize("weight", INGREDIENTS)
def test_ranking_ingredient(memory, monkeypatch, weight):
    def z_wins():
        return [path[-4:] for path in paths(memory.search_here(query)) if path[-4:] in ("a.md", "z.md")][0] == "z.md"

    neutral, query, loser, winner, others = INGREDIENTS[weight]
    memory.write({"z.md": winner, **({"a.md": loser} if loser else {}), **others})
    assert z_wins()
    take_out(monkeypatch, weight, neutral)
    assert not z_wins()


TAIL = ", and some more words to fill the line" * 5 + "."


def rivals(line, count=50):
    return "".join(f"{line} {number}{TAIL}\n\n" for number in range(count))


# weight: (the value that takes it out, query, the note). With the weight the snippet holds ANSWER.
SNIPPET_INGREDIENTS = {
    "NEXT_SHARE": (0, "lock", f"I set the lock{TAIL * 2}\n\nANSWER{TAIL}\n\n{rivals('Other')}"),
    "SPREAD_POWER": (0, "lock code bike", f"{rivals('Lock code')}Bike ANSWER{TAIL * 2}"),
    "OPENING_BOOST": (
        0,
        "lock bike code shed",
        f"Lock ANSWER{TAIL * 2}\n\n{rivals('Other')}Shed code bike lock{TAIL}",
    ),
    "PREVIOUS_SHARE": (
        0,
        "lock bike code shed",
        f"{rivals('Other')}Lock ANSWER{TAIL * 2}\n\nShed code bike lock{TAIL}",
    ),
}


@pytest.mark.parametrize("weight", SNIPPET_INGREDIENTS)
def test_snippet_ingredient(memory, monkeypatch, weight):
    neutral, query, text = SNIPPET_INGREDIENTS[weight]
    assert "ANSWER" in memory.write({"a.md": text}).search_here(query)["results"][0]["snippet"]
    take_out(monkeypatch, weight, neutral)
    assert "ANSWER" not in memory.search_here(query)["results"][0]["snippet"]


def test_the_first_results_do_not_depend_on_the_limit(server, memory):
    chance = random.Random(1)
    words = [f"word{letter}" for letter in "abcdefghijkl"]
    memory.write({f"{n}.md": ". ".join(chance.choices(words, k=chance.randint(3, 200))) for n in range(120)})
    for query in (" ".join(chance.sample(words, 3)) for _ in range(10)):
        all_fifty = server.find(query, limit=50)
        assert [server.find(query, limit=limit) for limit in (1, 8, 25)] == [
            all_fifty[:1],
            all_fifty[:8],
            all_fifty[:25],
        ]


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
    text = f"x{unit * 900} kestrel {unit * 900}"
    snippet = memory.write({"a.md": text}).search("kestrel")["results"][0]["snippet"]
    assert len(snippet) <= 2000 and all(piece.strip() in text for piece in snippet.split("…"))
    assert snippet.replace(unit, "").strip("x \n…") == "kestrel"


@pytest.mark.parametrize(("runner_up", "doubt", "winner"), [(9, 0, "z"), (5, 0, "a"), (5, 0.7, "z")])
def test_vectors_settle_close_calls_and_doubtful_ones(runner_up, doubt, winner):
    def hit(path, score=0):
        return memfs_search.Hit(memfs_search.Note(path, ord(path)), score, {"held": [0]}, {})

    clues = [memfs_search.Clue("held", 1 - doubt, {"held"}), memfs_search.Clue("lacked", doubt, {"lacked"})]
    query = memfs_search.Query(clues=clues)
    assert memfs_search.fuse(query, [hit("a", 10), hit("z", runner_up)], [hit("z")])[0].note.path == winner
