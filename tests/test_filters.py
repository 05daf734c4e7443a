import os

import pytest

from support import Memory, note, paths

FILES = {
    "work/a.md": note("tea", type="Person", tags="[red, green]"),
    "work/deep/b.md": note("tea", metadata="\n  type: place"),
    "workshop/c.md": "tea",
    "odd [1]/d.md": "tea",
    "e.md": "tea",
}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"path": ["work"]}, "ab"),
        ({"path": ["./Work/", "e.md"]}, "abe"),
        ({"path": ["**/e.md", "work/*/*.md"]}, "be"),
        ({"path": ["odd [1]"]}, "d"),
        ({"path": ["[ac].md"]}, "ac"),
        ({"path": ["."], "exclude": ["work*"]}, "de"),
        ({"where": ["TYPE=person"]}, "a"),
        ({"where": ["tags=green", "type=person"]}, "a"),
        ({"where": ["metadata.type=place"]}, "b"),
        ({"where": ["type=place"]}, "b"),
    ],
)
def test_path_exclude_and_where(memory, filters, expected):
    assert "".join(sorted(path[-4] for path in memory.write(FILES).find("tea", **filters))) == expected


def test_where_matches_no_nested_or_forged_field(memory):
    forged = '"x\\x03\\x01type\\x02person"'
    memory.write({"a.md": note("tea", type="project", owner="\n  type: person"), "b.md": note("tea", name=forged)})
    memory.write({"c.md": note("tea", type="project", metadata="\n  type: person")})
    assert memory.find("tea", where="type=person") == [] and memory.find("tea", where="owner.type=person") == ["a.md"]


def test_a_trailing_slash_means_a_folder(memory):
    memory.write({"projects.md": "tea", "projects/a.md": "tea"})
    assert memory.find("tea", exclude="projects/") == ["projects.md"]
    assert memory.find("tea", path="projects/") == ["projects/a.md"]


def merge(memory, base, side, main, merged):
    memory.init().commit(base, date="2024-01-01")
    memory.git("checkout", "-b", "side")
    memory.commit(side, date="2024-02-01")
    memory.git("checkout", "main")
    memory.commit(main, date="2024-03-01")
    memory.git("merge", "side", "--no-commit", check=False)
    memory.commit(merged, date="2024-09-01")


def test_a_merge_dates_only_the_notes_that_it_changed_itself(memory):
    side = {"a.md": "tea 1", "b.md": "tea 1", "c.md": "tea 1"}
    merge(memory, dict.fromkeys(side, "0"), side, {"a.md": "2", "c.md": "2"}, {"a.md": "tea 3", "c.md": "tea 1"})
    assert memory.find("tea", since="2024-08-01") == ["a.md"]
    assert memory.find("tea", since="2024-02-01", until="2024-02-01") == ["b.md", "c.md"]


@pytest.mark.posix
def test_a_shallow_clone_says_that_its_dates_are_unknown(memory):
    origin = Memory(memory.home, memory.home / "origin").init()
    origin.commit({"a.md": "tea"}, date="2020-01-01")
    origin.commit({"b.md": "x"})
    memory.git("clone", "--depth=1", origin.root.as_uri(), ".")
    assert "shallow" in memory.search("tea", until="2021-01-01")["warnings"][0]
    assert memory.search("tea")["warnings"] == []
    memory.git("fetch", "--unshallow")
    assert memory.find("tea", until="2021-01-01") == ["a.md"]


def test_filters_apply_before_the_limit(memory):
    memory.write(
        {f"big/{n}.md": "tea tea [[small/a]]" for n in range(200)} | {"small/a.md": "some tea, among other words"}
    )
    assert memory.find("tea", path="small") == memory.find("tea", exclude="big") == ["small/a.md"]
    assert "small/a.md" not in memory.find("tea", path="big")


def test_a_filter_that_leaves_no_files_says_so(memory):
    assert "leave no files" in memory.write(FILES).run("tea", "--path", "absent").stdout


def test_a_date_comes_from_path_frontmatter_git_or_the_disk(memory):
    memory.init().commit({"2020-01-05.md": note("tea", date="2021-01-05"), "b.md": note("tea", date="5 Jan 2021")})
    memory.commit({"c é.md": "tea", "d.md": "tea"}, date="2022-01-05")
    memory.write({"d.md": "tea, edited"})
    os.utime(memory.root / "d.md", (1672920000, 1672920000))
    for year, path in enumerate(["2020-01-05.md", "b.md", "c é.md", "d.md"], 2020):
        assert memory.find("tea", since=f"{year}-01-05", until=f"{year}-01-05") == [path]


@pytest.mark.parametrize("day", ["2026-03-14T09:30:00Z", "2026/3/14", "14.03.2026", "3/14/2026", "14 Mar 2026"])
def test_an_unambiguous_date_is_read_in_any_spelling(memory, day):
    memory.write({"a.md": note("tea", date=day), "b.md": note("tea", date="2026-03-15")})
    assert memory.find("tea", since=day, until=day) == ["a.md"]


def test_an_ambiguous_date_is_named_rather_than_guessed(memory):
    report = memory.write({"a.md": note("tea", date="03/04/2026")}).search("tea", since="2020-01-01")
    assert "a.md" in report["warnings"][0] and "YYYY-MM-DD" in report["warnings"][0]


def test_assets_are_found_by_content_or_name_only_when_asked(memory):
    memory.write({"assets/profile.png": b"\x89PNG\0", "skills/pdf/run.py": "# rotate pages\nturn(90)\n", "a.md": "x"})
    assert memory.find("profile image", assets=True) == ["assets/profile.png"]
    [script] = memory.search("rotate", assets=True)["results"]
    assert (script["path"], script["heading"]) == ("skills/pdf/run.py", "")
    assert memory.find("profile rotate") == []


def test_a_plain_search_starts_no_git(memory):
    memory.init().commit({"a.md": "tea"})
    report = memory.json("tea", "--path", "a.md", env={"PATH": ""})
    assert (paths(report), report["warnings"]) == (["a.md"], [])
