"""Notes are read the way they are written: in sections, logs, tables and lists."""

import base64
import random

import pytest

from support import filler, note

BLOB = base64.b64encode(random.Random(1).randbytes(45_000)).decode()
PLACES = [f"Site{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]


def best(searcher, query):
    """With so small a budget that only the right passage fits."""
    return searcher.search(query, max_chars=1100)["results"][0]


@pytest.mark.parametrize("lines", [3, 600])
def test_a_passage_matches_through_the_headings_above_it(server, memory, lines):
    sections = [f"## {name}\n{filler(lines)}### Database\nPort {port}.\n" for port, name in enumerate(PLACES[:9], 5400)]
    memory.write({"a.md": "# Servers\n" + "".join(sections)})
    result = best(server, "sitef database port")
    assert result["heading"] == "Sitef / Database" and "## Sitef" in result["snippet"] and "5405" in result["snippet"]


def test_a_list_item_matches_through_the_items_above_it(server, memory):
    memory.write({"a.md": "".join(f"- {name}\n  - Food\n    - Likes: dish {n}\n" for n, name in enumerate(PLACES * 2))})
    assert "- Sitet\n  - Food\n    - Likes: dish 19" in best(server, "what food does sitet like")["snippet"]


@pytest.mark.parametrize("rows", [200, 3000])
def test_a_table_row_comes_with_its_header(server, memory, rows):
    table = "".join(f"| host{n} | {n} |\n" for n in range(rows))
    memory.write({"a.md": f"| Host | Monthly cost |\n|---|---|\n{table}| willow | 140 |\n"})
    snippet = best(server, "willow")["snippet"]
    assert snippet.startswith("| Host | Monthly cost |") and "| willow | 140 |" in snippet


@pytest.mark.parametrize(
    "entry",
    [
        "## 2026-05-{:02}\n",
        "## Friday, May {}, 2026\n",
        "## {}.5.2026\n",
        "- {} de maio de 2026: ",
        "* [2026/5/{} 10:15] ",
    ],
)
def test_an_entry_matches_by_its_date_however_either_side_spells_it(server, memory, entry):
    memory.write({"a.md": "".join(f"{entry.format(day)}Deed {day}. {filler(4)}" for day in range(1, 29))})
    for query in ("2026-05-09", "9 May 2026", "May 9", "9. Mai 2026", "deed on 09.05.2026"):
        assert "Deed 9." in best(server, query)["snippet"], query


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("lines", [1, 60])
def test_of_entries_that_match_alike_the_newest_is_shown(server, memory, order, lines):
    entries = [f"## 2026-03-{day:02}\nThe gate code is {day}.\n{filler(lines)}" for day in range(1, 29)]
    memory.write({"a.md": "".join(order(entries))})
    assert "The gate code is 28." in best(server, "gate code")["snippet"]


def test_a_matching_field_is_shown(server, memory):
    memory.write({"a.md": note("Serviced in spring.", description="My car", plate="QUOKKA 77", colour="red")})
    result = best(server, "quokka")
    assert (result["line"], result["snippet"]) == (3, "plate: QUOKKA 77\ncolour: red\nServiced in spring.")


@pytest.mark.parametrize(
    "text",
    [
        "---\ntitle: Fix for PR # 42 about the walrus\n---\nbody",
        "---\ntodo:\n  - walrus: feed it\n---\nbody",
        "---\nWalrus number: 218\n---\nbody",
        "---\ndescription: only a walrus\n---\n",
        "a," * 148 + "walrus" + ",b" * 200,
    ],
)
def test_no_text_is_lost(server, memory, text):
    memory.write({"a.md": text})
    assert "walrus" in server.text("walrus").partition("\n")[2].lower()


def test_text_with_brackets_is_not_a_list(server, memory):
    memory.write({"a.md": note("tea", title="[WIP] notes on [[Alice]]")})
    assert server.find("tea", where="title=[wip] notes on [[alice]]") == ["a.md"]


@pytest.mark.parametrize(
    "encoded",
    [
        f"![photo](data:image/png;base64,{BLOB})",
        base64.encodebytes(base64.b64decode(BLOB)).decode(),
        f'"key": "{BLOB}"',
    ],
    ids=["data URI", "wrapped", "inline"],
)
def test_base64_is_not_text(server, memory, encoded):
    memory.write({"a.md": f"The fuse box is shown here:\n\n{encoded}\n\nThe third switch is the oven.\n"})
    snippet = server.search("fuse box")["results"][0]["snippet"]
    assert "third switch" in snippet and len(snippet) < 200
    piece = max((piece for piece in BLOB[:9000].replace("+", "/").split("/") if piece.isalpha()), key=len)
    assert server.find(piece) == [] and server.find(BLOB[:30], exact=True) == ["a.md"]


def test_a_list_of_hashes_is_text(server, memory):
    hashes = [random.Random(n).randbytes(32).hex() for n in range(9)]
    memory.write({"a.md": "\n".join(hashes)})
    assert server.find(hashes[4]) == ["a.md"]


@pytest.mark.parametrize("order", [list, reversed])
def test_the_newest_entry_of_a_huge_log_is_shown_and_other_notes_are_found(memory, order):
    entries = [f"## {year}-01-05\nThe gate code is {year * 3}.\n\n{filler(450)}\n" for year in range(1990, 2030)]
    memory.write({"log.md": "".join(order(entries)), "other.md": "A gate." + filler(50)})
    log, other = memory.search("gate code")["results"]
    assert (log["heading"], other["path"]) == ("2029-01-05", "other.md") and "6087" in log["snippet"]
