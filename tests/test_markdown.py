import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from memfs_search import CUT_PASSAGE_CHARS, LEFT_OUT, MAX_PASSAGE_CHARS, cut_blocks, cut_passages, split_frontmatter
from support import filler, note


@pytest.mark.parametrize(
    ("header", "description"),
    [
        ("description: Commute: tickets and times", "Commute: tickets and times"),
        ("description: fixes bug #12", "fixes bug #12"),
        ("description: Fix for PR # 42", "Fix for PR # 42"),
        ("description: 'quoted' # a comment", "quoted"),
        ("description: [WIP] notes on [[Alice]]", "[WIP] notes on [[Alice]]"),
        ('description: "a \\"b\\" \\u00e9 \\ud83d\\ude00"', 'a "b" é 😀'),
        ("description: 'it''s'", "it's"),
        ('description: "one" and "two"', '"one" and "two"'),
        ("description: [WIP] a draft", "[WIP] a draft"),
        ("description: first\n  second: still", "first second: still"),
        ("description: first\nand an unindented rest", "first and an unindented rest"),
        ("description:\n  on the next line", "on the next line"),
        ("description: |\n  one\n  two\nlimit: 5", "one two"),
        ("description: >-\n  one\n  two\n\n  three", "one two three"),
        ("Description: capital key", "capital key"),
        ("metadata:\n  description: nested", ""),
    ],
)
def test_description_is_the_parsed_value(server, memory, header, description):
    memory.write({"a.md": f"---\n{header}\n---\nkestrel\n"})
    [result] = server.search("kestrel")["results"]
    assert result["description"] == description and result["snippet"].endswith("kestrel")


def test_values_and_keys_are_words_but_for_lettas_own_two(server, memory):
    header = "tags: [alpha, 'bravo, two']\nmeta:\n  owner: charlie\nlinks:\n- to: delta\n- echo\nflow: {size: foxtrot}"
    memory.write({"a.md": f"---\nname: Other\ndescription: {'long ' * 50}\n{header}\n---\nbody"})
    assert all(server.find(word) for word in ("alpha", "bravo", "charlie", "delta", "echo", "foxtrot"))
    assert server.find("owner") and server.find("size") and not server.find("name description")


@pytest.mark.parametrize(
    "text",
    [
        "---\ndescription: open\n\nkestrel",
        "---\nkestrel is prose\n---\nrest",
        "---\ndescription: open\n\n# Title\nA kestrel.\n\n---\nrest",
        '---\ndescription: "kestrel\ntags: [open\n---\nrest',
        "---\n# kestrel\n---\nrest",
    ],
)
def test_a_broken_header_hides_nothing(memory, text):
    assert memory.write({"a.md": text}).find("kestrel") == ["a.md"]


@pytest.mark.parametrize(("prefix", "newline"), [("\ufeff", "\n"), ("", "\r\n"), ("", "\r"), ("\ufeff\n \n", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(memory, prefix, newline):
    clean = note("# Birds\nA kestrel nests here.\nIt hunts mice.", description="Garden")
    [expected] = memory.write({"a.md": clean}).search("kestrel")["results"]
    [result] = memory.write({"a.md": (prefix + clean).replace("\n", newline)}).search("kestrel")["results"]
    assert result == expected | {"line": expected["line"] + prefix.count("\n")}


def test_a_result_knows_its_line_and_heading_outside_code_fences(memory):
    body = f"# Top\n{filler(900)}## Birds ##\n~~~sh\n# comment\n```\n# another\n~~~\n{filler(900)}A kestrel nests."
    text = note(body, description="d")
    [result] = memory.write({"a.md": text}).search("kestrel")["results"]
    assert (result["heading"], text.split("\n")[result["line"] - 1]) == ("Birds", "A kestrel nests.")


MARKDOWN = st.lists(st.sampled_from([*"-\n\n :#>|\"'[]{},`.a猫\\\t", "---\n", "key: ", "```", "x" * 170])).map("".join)


@settings(max_examples=400)
@given(st.text() | MARKDOWN)
def test_the_parser_never_raises(text):
    for candidate in (text, f"---\n{text}\n---\nbody"):
        assert 0 <= split_frontmatter(candidate)[1] <= len(candidate)


@settings(max_examples=400)
@given(st.text() | MARKDOWN)
def test_passages_add_up_to_the_body_and_know_their_lines(body):
    text = ""
    for passage in cut_passages(cut_blocks(body)):
        assert 0 < len(passage.text) <= MAX_PASSAGE_CHARS and passage.line == 1 + text.count("\n")
        text += passage.text
    assert text == body.rstrip() + "\n"


@pytest.mark.parametrize("room", [1, 2])
def test_the_mark_for_an_image_is_never_cut_in_two(room):
    body = "é" * (CUT_PASSAGE_CHARS - room) + LEFT_OUT + "é" * MAX_PASSAGE_CHARS
    assert any(LEFT_OUT in passage.text for passage in cut_passages(cut_blocks(body)))


VALUES = st.text("ab é猫:#'\"\\,[]{}-\n", min_size=1, max_size=60)


@settings(max_examples=600)
@example({"name": ['": ']}, '"', False, 20)
@example({"tags": ["todo: call", '\\"', ":: \n:"]}, None, None, 20)
@example({"tags": [':::::::"" \n:']}, None, None, 20)
@given(
    st.dictionaries(st.sampled_from(["name", "some-key", "tags"]), VALUES | st.lists(VALUES, min_size=1), min_size=1),
    st.sampled_from([None, '"', "'", "|", ">"]),
    st.sampled_from([False, None]),
    st.sampled_from([20, 1000]),
)
def test_the_parser_agrees_with_pyyaml(fields, style, flow, width):
    if flow is None and not any(isinstance(value, list) for value in fields.values()):
        flow = False  # PyYAML would write the whole header as one flow map.
    header = yaml.safe_dump(fields, default_style=style, default_flow_style=flow, width=width, allow_unicode=True)
    expected = {key: value if isinstance(value, list) else [value] for key, value in yaml.safe_load(header).items()}
    in_one_line = {key: [" ".join(value.split()) for value in values] for key, values in expected.items()}
    assert split_frontmatter(f"---\n{header}---\n")[0] == in_one_line


def test_a_tables_header_stands_over_its_own_rows_alone():
    text = "| Thing | Size |\n| Shoes | 38 |\n\n- Car\n\n| Day | Hours |\n| Monday | 4 |\n\n| Room |\n| Hall |\n"
    trails = {block.text.strip("|- \n"): block.trail for block in cut_blocks(text) if block.trail}
    assert trails == {"Shoes | 38": "| Thing | Size |\n", "Monday | 4": "| Day | Hours |\n", "Hall": "| Room |\n"}


def test_an_underlined_line_is_a_heading():
    *_, work, _, home = cut_blocks("Work\n----\nTarn Labs.\n\nHome\n====\n\nElm Street.")
    assert (work.trail, home.trail) == ("Work\n", "Home\n")


def test_a_quoted_sentence_that_is_wrapped_is_one_block():
    quote = "> The boiler is serviced\n> each spring.\n"
    assert [block.text for block in cut_blocks(f"{quote}> - Call first\n> - Pay later")][0] == quote
