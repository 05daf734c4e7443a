"""Strong only when it can be believed; and the current fact before its echoes."""

import pytest

from support import filler, note, paths

OTHERS = {"office.md": "The printer is upstairs.", "garden.md": "Beans go in after the frost."}


@pytest.mark.parametrize(
    ("query", "also", "text", "lacks"),
    [
        ("vector store Pinecone choice", ["vector store choice"], "Our vector store choice is made.", ["Pinecone"]),
        ("invoice 1044 amount due", ["invoice amount due"], "The amount due on invoice 1043 is 90.", ["1044"]),
        ("what does max_retries limit", [], "The max_tries setting is a limit on retries.", ["max_retries"]),
        ("Ann's birthday", ["Ann date of birth", "about Ann"], "# Ann\nAnn leads billing.", ["birthday"]),
        ("favourite editor", ["user"], "The user has a favourite mug.", ["editor"]),
        ("Cy contact", [], "Cy asked for a new contract.", ["contact"]),
        ("post", [], "We run postgres.", ["post"]),
    ],
)
def test_a_result_that_lacks_what_matters_is_weak_and_says_what(server, memory, query, also, text, lacks):
    memory.write(OTHERS | {"a.md": text})
    report = server.search(query, also=also)
    assert (report["match"], report["lacks"], paths(report)[0]) == ("weak", lacks, "a.md")
    verdict, _, rest = server.text(query, also=also).partition("\n")
    assert "Unsure if this answers. " in verdict and f"lacks: {lacks[0]}." in verdict and text[-15:] in rest


def test_with_other_wordings_no_typo_is_guessed_but_spellings_still_match(server, memory):
    memory.write({"a.md": "A miscount of the colour samples."})
    assert server.find("discount", also="coupon") == [] and server.find("discount") == ["a.md"]
    assert server.find("color", also="hue") == ["a.md"]


NO_EVIDENCE = [
    "- [Boiler warranty](boiler.md) - the boiler warranty",
    "- [[boiler]]: the boiler warranty",
    "- 📄 [[boiler]] → the boiler warranty",
    "- Boiler warranty: see [[boiler]].",
    "See boiler.md for the boiler warranty.",
    "![[Boiler warranty]] [[Roof]]",
    "| boiler warranty | [boiler](boiler.md) |",
    '---\nrelated: "[[Boiler warranty]]"\n---\nA newsletter.',
    "- Boiler warranty:\n- Roof: slate",
    "Boiler warranty: {{date}}",
    "- Boiler warranty: [fill in]",
    "- **Boiler warranty:** _(optional)_",
    "Boiler warranty: <% tp.date.now() %>",
    "Boiler warranty: ...",
    "Boiler warranty::\nRoof::",
    "| Thing | Until |\n|---|---|\n| Boiler warranty | |\n| Roof | 2040 |",
    "| Thing | Until | By |\n|---|---|---|\n| Boiler warranty | TBD | ? |",
    "Roof: slate.\n\n## Boiler warranty\n-\n\n## Meters\nIn the hall.",
    "- What is the boiler warranty?\n- Who has the key?",
    '> memfs_search {"query": "boiler warranty"}',
    'memfs_search(query="boiler warranty")',
    "- Q: how long is the boiler warranty\n- Fixed the footer.",
    "- Ann asked about the boiler warranty.\n- Fixed the footer.",
    "<!-- boiler warranty -->\nFixed the footer.",
    "~~The boiler warranty ends in May.~~",
    "- [[boiler]] (the boiler warranty)",
    "For the boiler warranty, see [[boiler]].",
    "| Note | About |\n|---|---|\n| [boiler](boiler.md) | the boiler warranty |",
    "- Boiler warranty: unknown",
    "- Boiler warranty: tbd",
    "- Boiler warranty: XXX",
    "- Boiler warranty: -",
    "- Boiler warranty: to be filled in",
    "---\nboiler_warranty: null\n---\nA newsletter.",
    "---\nboiler_warranty: []\n---\nA newsletter.",
    "User: what is the boiler warranty?\nAssistant: I don't know.",
]


@pytest.mark.parametrize("text", NO_EVIDENCE)
def test_text_that_is_no_evidence_is_never_strong_and_ranks_below_an_answer(server, memory, text):
    memory.write(OTHERS | {"a.md": text})
    assert (server.search("boiler warranty")["match"], server.find("boiler warranty")) == ("weak", ["a.md"])
    memory.write({"z.md": "The boiler was fitted in spring. Its warranty runs to 2031."})
    assert (server.search("boiler warranty")["match"], server.find("boiler warranty")[0]) == ("strong", "z.md")


@pytest.mark.parametrize(
    "text",
    [
        "What is the boiler warranty?\nTen years.",
        "- Q: how long is the boiler warranty\n- A: ten years",
        "- Q: how long is the boiler warranty?\n- A: ten years",
        "Ann asked about the boiler warranty. It is ten years.",
        "Ann asked for a longer boiler warranty.",
        "| Thing | Until | By |\n|---|---|---|\n| Boiler warranty | | Haldane |",
        "Boiler warranty: [ten years, parts]",
        "- Boiler warranty:\n  - ten years",
        "[[Ann]] has the boiler warranty.",
        "- Boiler warranty: unknown to the landlord, who pays anyway",
        "- Boiler warranty: none",
    ],
)
def test_an_answered_question_a_filled_label_and_a_sentence_with_a_link_are_evidence(memory, text):
    assert memory.write(OTHERS | {"a.md": text}).search("boiler warranty")["match"] == "strong"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("a.md", {"status": "Superseded"}),
        ("a.md", {"status": "rejected"}),
        ("a.md", {"superseded_by": "z.md"}),
        ("a.md", {"metadata": "\n  status: expired"}),
        ("old/Archive/a.md", {"status": "done"}),
    ],
)
def test_a_retired_note_counts_for_less_and_is_labelled(server, memory, path, fields):
    memory.write({path: note("Our CI provider is Travis.", **fields)})
    memory.write({"z.md": note("We moved CI to another provider.", superseded_by="null", status="active")})
    current, retired = server.search("CI provider")["results"]
    assert (current["path"], "retired" in current, retired["retired"]) == ("z.md", False, True)
    assert server.text("CI provider").count("retired") == 1


@pytest.mark.parametrize(
    ("opening", "is_retired"),
    [
        ("# 3. Builds\n\nDate: 2024-01-05\n\n## Status\n\nSuperseded by [9](z.md)", True),
        ("# Builds\n\n* Status: deprecated\n* Deciders: Ann", True),
        ("**Status**: Rejected (too dear)", True),
        ("| Field | Value |\n|---|---|\n| Status | Obsolete |", True),
        ("# Builds\nThis note has been replaced by z.md.", True),
        ("Superseded by z.md", True),
        ("# Builds\n\n## Status\n\nAccepted. Supersedes 2.", False),
        ("# Builds\n\n## Status\n\nDeprecated steps were removed.", False),
        ("# Services\n\n## Jenkins\nStatus: cancelled", False),
        ("# Services\n- Jenkins\n  - Status: cancelled", False),
        ("This flight was cancelled.", False),
        ("Deprecated: the old runner.", False),
    ],
)
def test_a_body_retires_its_note_only_where_it_speaks_for_the_whole(memory, opening, is_retired):
    [result] = memory.write({"a.md": opening + "\n\nOur CI provider is Travis."}).search("CI provider")["results"]
    assert ("retired" in result) == is_retired


@pytest.mark.parametrize("copies", [4, 45])
def test_a_line_that_many_notes_repeat_is_shown_once_after_its_source(server, memory, copies):
    memory.write({f"log/{n}.md": f"Carried over: renew the domain name.\nTicket {n}." for n in range(copies)})
    memory.write({"web.md": f"We renew the domain name at Porkwing.\n{filler(3)}"})
    text = server.text("renew the domain name")
    assert "1. web.md" in text and text.count("Carried over") <= 1
    assert len(server.find("renew the domain name", limit=50)) == copies + 1


def test_a_question_in_two_parts_gets_text_for_both(server, memory):
    memory.write(OTHERS | {"car.md": "# Car inspection\nThe car inspection is due in June.", "a.md": "Dentist: Aalto."})
    text = server.text("who is my dentist and when is the car inspection due")
    assert "June" in text and "Aalto" in text


def test_the_one_note_with_a_name_is_shown_though_others_outrank_it(server, memory):
    memory.write(OTHERS | {f"{n}-house-offer.md": f"Our offer on house {n} is waiting." for n in range(4)})
    memory.write({"archive/search.md": "Pellam Row flooded, so we withdrew."})
    text = server.text("house offer Pellam")
    assert "5. archive/search.md" in text and "flooded" in text


def test_a_path_with_full_opens_a_note(server, memory):
    memory.write(OTHERS | {"kiln.md": f"# Kiln\n{filler(200)}Fired on Mondays.\n"})
    [result] = server.search("", path="kiln.md", full=True)["results"]
    assert (result["snippet"] + "\n", result["whole"]) == ((memory.root / "kiln.md").read_text(), "note")
    assert server.text("", path="kiln.md", full=True, max_chars=2000).count("[… cut]") == 1
