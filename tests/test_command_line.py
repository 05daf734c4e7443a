import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import COMMAND, PROJECT, SCRIPT, filler, heed_ctrl_c, note, without_fts5


def on_terminal(memory, *argv, **env):
    if not hasattr(os, "openpty"):
        pytest.skip("no terminal to be had")
    ours, theirs = os.openpty()
    child = subprocess.Popen(
        [*COMMAND, *argv], stdin=theirs, stdout=theirs, stderr=theirs, env=memory.env | env, cwd="/"
    )
    screen = os.read(ours, 65536).decode()
    child.wait(30)
    os.close(theirs)
    os.close(ours)
    return screen


def test_the_script_works_copied_alone_and_leaves_git_clean(memory):
    memory.init().commit({"a.md": "kestrel"})
    copy = shutil.copy(SCRIPT, memory.home)
    done = subprocess.run([sys.executable, "-I", "-S", copy, "kestrel"], env=memory.env, capture_output=True, text=True)
    assert "a.md:1" in done.stdout
    assert memory.git("status", "--ignored", "--porcelain") == ""
    assert os.access(SCRIPT, os.X_OK)


def test_the_example_memory_answers_the_readme_search(memory):
    done = memory.run("--memory-dir", PROJECT / "tests/example-memory", "how", "do", "I", "roll", "back")
    assert "1. projects/deploy.md" in done.stdout and "shopctl rollback" in done.stdout


def test_options_stand_anywhere_and_two_dashes_end_them(memory):
    memory.write({"a.md": "never rm -rf the install", "b.md": "rm"})
    assert memory.run("rm", "-n", "1", "install", "--files-only").stdout == "a.md\n"
    assert memory.json("--", "rm", "-rf", "--json")["query"] == "rm -rf --json"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["rm", "-rf"], "Put --"),
        (["x", "--stat"], "Unknown option --stat"),
        (["npm", "--install"], "takes no words"),
        (["--status", "--reindex"], "cannot be combined"),
        (["--reindex", "--full"], "does not apply"),
        (["x", "--limit"], "expected one argument"),
        (["x", "-n", "many"], "a number"),
        (["x", *["--also=y"] * 9], "over 8"),
        (["x", "--since", "2026-13"], "YYYY-MM"),
        (["x", "--mode", "fuzzy"], "keyword, semantic, hybrid"),
        (["x", "--since", "03/04/2026"], "YYYY-MM-DD"),
        (["x", "--where", "type"], "key=value"),
        (["x" * 4001], "4,000"),
        (["--query", " "], "query is empty"),
    ],
)
def test_bad_arguments_get_one_line_or_json(memory, argv, cause):
    done = memory.run(*argv)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith("Error:") and cause in done.stderr
    done = memory.run("--json", *argv)
    assert done.returncode == 2 and cause in json.loads(done.stdout)["error"]["message"]


@pytest.mark.parametrize("stdin", ["", "{", "[]", '{"q": "x"}', '{"query": ["x"]}', '{"query": "x", "limit": true}'])
def test_bad_json_input_is_refused_in_json(memory, stdin):
    done = memory.run("--json", stdin=stdin)
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (2, "bad_arguments")


def test_absolute_paths_work_from_any_folder(memory):
    memory.init().commit({"my notes/a.md": "tea"})
    path = (memory.root / "my notes/a.md").as_posix()
    assert memory.run("tea", "--files-only", "--absolute").stdout == f"{path}\n"
    assert memory.run("tea", "--exact", "--absolute").stdout.endswith(f"\n{path}:1: tea\n")
    assert memory.json("--history", "--path=.", "--absolute")["commits"][0]["paths"] == [path]


def test_a_limit_over_fifty_is_lowered_with_a_warning(memory):
    report = memory.write({f"{n}.md": "tea" for n in range(60)}).search("tea", limit=99)
    assert len(report["results"]) == 50 and "50" in report["warnings"][0]


def test_exit_status(memory):
    assert memory.run("nothing").returncode == 0
    assert memory.run("x", "--memory-dir", "/absent").returncode == 1
    assert "examples:" in memory.run("--help").stdout
    assert memory.json("--version")["ok"]


def test_a_miss_names_the_words_that_occur_nowhere(memory):
    memory.write({"a.md": "the kestrel"})
    assert memory.run("the", "walrus").stdout.startswith("No matches. Found nowhere: walrus.")
    assert memory.run("walrus", "--files-only").stdout == ""


def test_warnings_stay_out_of_a_pipe(memory):
    done = memory.write({"a.md": "kubernetes"}).run("kuberentes", "--files-only")
    assert done.stdout == "a.md\n" and done.stderr.startswith("Warning:")


def test_full_gives_the_body_or_the_part_around_the_match(memory):
    memory.write({"short.md": note("A kestrel.\n\nMore.", a="b"), "long.md": f"{filler(300)}A walrus.\n{filler(300)}"})
    assert memory.search("kestrel", full=True)["results"][0]["snippet"] == "a: b\nA kestrel.\n\nMore."
    report = memory.search("walrus", full=True)
    snippet = report["results"][0]["snippet"]
    assert (
        "walrus" in snippet and snippet.endswith("cut]") and 5000 < len(snippet) <= 6000 and report["results"][0]["cut"]
    )


@pytest.mark.parametrize("budget", [600, 1000, 3000, 30000])
@pytest.mark.parametrize("form", ["text", "json"])
def test_max_chars_bounds_the_answer_and_says_so(server, memory, budget, form):
    memory.write(
        {f"{n}.md": note(f"{'😀 ' * 1000}\nA kestrel.\n{filler(60)}", description="d " * 300) for n in range(9)}
    )
    text = server.call(query="kestrel", full=True, max_chars=budget, format=form)["content"][0]["text"]
    assert len(text.encode("utf-16-le")) // 2 <= budget and "max_chars" in text and "A kestrel" in text
    assert form == "text" or json.loads(text)["omitted"]


def test_a_terminal_gets_colour_and_paths_that_open(memory):
    memory.write({"a.md": "Two kestrels nest."})
    assert "\x1b[1;33mkestrels\x1b[0m nest" in on_terminal(memory, "kestrel")
    plain = on_terminal(memory, "kestrel", NO_COLOR="1")
    assert "\x1b" not in plain and f"{str(memory.root)[1:]}/a.md:1" in plain
    assert "\x1b" not in memory.run("kestrel").stdout


@pytest.mark.parametrize("word", ["4312", "C++", "sha256", "👍"])
def test_a_match_that_is_not_all_letters_is_coloured_too(memory, word):
    memory.write({"a.md": f"See {word} here."})
    assert f"\x1b[1;33m{word}\x1b[0m here" in on_terminal(memory, word)


def test_json_does_not_wait_on_a_terminal(memory):
    assert "bad_arguments" in on_terminal(memory, "--json")


def test_a_closed_pipe_leaves_no_traceback(memory):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "x"], env=memory.env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.posix
def test_a_long_index_shows_progress_and_ctrl_c_ends_it_quietly(memory):
    memory.write({f"{n}.md": filler(40_000) for n in range(30)})
    child = subprocess.Popen([*COMMAND, "x"], env=memory.env, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c)
    assert child.stderr.readline().startswith("Indexing")
    child.send_signal(signal.SIGINT)
    assert "Traceback" not in child.communicate()[1] and child.returncode == 130


def test_a_python_without_fts5_gets_a_clear_error(memory):
    assert memory.json("x", env=without_fts5(memory))["error"]["code"] == "no_fts5"


@pytest.mark.parametrize("value", ["--json", "--sync", "--format=json"])
def test_an_options_value_is_never_taken_for_an_option(memory, value):
    assert not memory.write({"a.md": f"Pass {value} to it."}).run(f"--query={value}").stdout.startswith("{")


@pytest.mark.parametrize("lines", [1300, 1400, 3000])
def test_no_cut_mark_follows_the_last_line_of_a_note(memory, lines):
    [result] = memory.write({"a.md": "Some text here.\n" * lines + "walrus last.\n"}).search("walrus", full=True)[
        "results"
    ]
    assert result["snippet"].startswith("[… cut]") and result["snippet"].endswith("walrus last.")
