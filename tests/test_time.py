"""When things were said: a log's entries, relative dates, and the newest of what matches."""

from datetime import date, timedelta

import pytest

from support import filler, paths

LOG = "# Log\n\n## 2026-03-02\nDeploy failed on a full disk.\n\n## 2026-08-19\nDeploy went well.\n"


def day(back):
    return str(date.today() - timedelta(back))


@pytest.mark.parametrize(
    "log",
    [
        LOG,
        "- 2 March 2026: Deploy failed on a full disk.\n- 2026/8/19 Deploy went well.\n",
        "**March 2, 2026**\n\nRain.\n\nDeploy failed on a full disk.\n\n2026-08-19\n\nDeploy went well.\n",
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_dates_go_by_a_logs_entries_and_show_only_those_that_pass(server, memory, log, exact):
    memory.write({"log.md": log})
    march = server.text("deploy", since="2026-03", until="2026-03", exact=exact)
    august = server.text("deploy", since="2026-08", exact=exact)
    assert "full disk" in march and "went well" not in march and "whole note" not in march
    assert "went well" in august and "full disk" not in august
    assert server.find("disk", since="2026-08", exact=exact) == server.find("deploy", until="2026-02") == []
    assert server.find("", since="2026-03-02", until="2026-03-02") == ["log.md"]


def test_a_result_says_which_kind_of_date_it_has(server, memory):
    memory.write({"log.md": LOG, "plan.md": "- Dentist on 2020-05-01\n"})
    assert "(entry of 2026-03-02" in server.text("disk") and f"(edited {day(0)}" in server.text("dentist")
    assert server.search("disk")["results"][0]["entry_date"] == "2026-03-02"
    assert server.find("dentist", until="2021-01") == []


def test_a_month_in_a_path_counts(server, memory):
    memory.write({"journal/2024-05.md": "A heron.", "2024/06/notes.md": "A heron too."})
    assert server.find("heron", since="2024-05-20", until="2024-05") == ["journal/2024-05.md"]
    assert server.find("heron", since="2024-06", until="2024-06") == ["2024/06/notes.md"]
    assert (len(server.find("heron", since="2024", until="2024")), server.find("heron", until="2023")) == (2, [])


@pytest.mark.parametrize(
    ("phrase", "back"),
    [
        ("today", 0),
        ("Yesterday", 1),
        ("24h", 1),
        ("3 days ago", 3),
        ("two days ago", 2),
        ("last week", 7),
        ("2w", 14),
        ("now", 0),
        ("last night", 1),
    ],
)
def test_a_filter_takes_a_relative_date(server, memory, phrase, back):
    memory.write({f"{day(back)}.md": "tea", f"{day(back + 1)}.md": "tea"})
    assert server.find("tea", since=phrase) == [f"{day(back)}.md"]


def test_a_query_takes_the_same(server, memory):
    memory.write({f"{day(back)}.md": f"Lunch was dish {back}." for back in (0, 1, 3)})
    memory.write({"2024-03-02.md": "Lunch today. Nothing happened yesterday. It came 3 days ago. A 24h race."})
    weekday = f"{date.today() - timedelta(3):%A}"
    asked = {"what happened yesterday": 1, "lunch today": 0, "what did I do 3 days ago": 3, f"lunch last {weekday}": 3}
    assert {query: server.find(query)[0] for query in asked} == {
        query: f"{day(back)}.md" for query, back in asked.items()
    }
    assert server.find("it came many days ago") == server.find("24h race") == ["2024-03-02.md"]


@pytest.mark.posix
def test_commits_are_ordered_as_instants_and_dated_by_the_callers_day(memory):
    memory.init().env["TZ"] = "PDT7"
    for name, moment in (("older.md", "2026-03-15T01:00:00+0000"), ("newer.md", "2026-03-14T20:00:00-0700")):
        memory.write({name: "x"}).git("add", name)
        memory.git("commit", "--message", name, "--date", moment)
    assert memory.find("", until="2026-03-14") == ["newer.md", "older.md"]


@pytest.mark.parametrize("word", ["latest", "last", "current", "most recent"])
def test_these_words_ask_for_the_newest_and_do_not_count_against_it(server, memory, word):
    memory.write({"2025-04-04.md": f"Dog's {word} weight: 14 kg.", "word.md": f"The {word} thing."})
    memory.write({"log.md": f"## 2025-01-01\nDog weight 12 kg.\n## 2026-12-01\n{filler(2)}The dog's weight is 19 kg."})
    report = server.search(f"dog's {word} weight")
    assert (paths(report), report["match"], report["results"][0]["line"]) == (["log.md", "2025-04-04.md"], "strong", 6)


@pytest.mark.parametrize("query", ["last name", "current account", "ubuntu-latest"])
def test_they_still_match_as_words(server, memory, query):
    memory.write({"2020-01-01.md": f"The {query} is set.", "2026-01-01.md": "A name, an account, and ubuntu."})
    assert server.find(query)[0] == "2020-01-01.md"
