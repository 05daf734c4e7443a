"""Every way that people type: one analysis must serve the note and the query."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import Memory, Server, filler, note


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    memory = Memory(tmp_path_factory.mktemp("words"))
    with Server(memory) as server:
        yield memory, server


# query, the note that it means, a look-alike
MATCHES = [
    ("猫", "我养了一只猫", "邻居家的狗"),
    ("我的猫叫什么名字？", "养了一只猫叫豆豆", "不知道做什么"),
    ("猫の名前は何ですか", "うちの猫はタマです", "これは何ですか"),
    ("コーヒー", "毎朝コーヒーを飲む", "コピーを取る"),
    ("ｺｰﾋｰ", "コーヒー", "コピー"),
    ("여권을", "여권이 만료된다", "회원권을 샀다"),
    ("집은", "집에 간다", "돈은 없다"),
    (unicodedata.normalize("NFD", "여권"), "여권 갱신", "회원권"),
    ("ฉันดื่มกาแฟตอนไหน", "ดื่มกาแฟดำทุกเช้า", "ฉันชอบแฟน"),
    ("用Python写", "脚本是Python的", "脚本是Ruby的"),
    ("ОТПУСК", "в отпуске", "выпуск"),
    ("ΟΔΟΣ", "η οδός", "έξοδος"),
    ("दाल", "दाल चावल", "दिल दल"),
    ("مدرسة", "مَدْرَسَة", "مدرس"),
    ("Nunez", unicodedata.normalize("NFD", "Núñez"), "Nunes"),
    ("strasse lodz", "Straße in Łódź", "strata"),
    ("O'Dwyer", "O’Dwyer", "Dwyer Lane"),
    ("Mel's", "Mel", "it's"),
    ("failed", "\x1b[1;31mFAILED\x1b[0m", "passed"),
    ("книги", "любимая книга", "кино"),
    ("nodejs", "Node.js", "node"),
    ("1000", "1,000 euros", "100"),
    ("__init__", "def __init__(self)", "init, init"),
    ("⚠", "⚠️ careful", "✅ done"),
    ("👍", "👍🏽", "👎🏽"),
    ("C++", "in C++.", "C and C#"),
    ("C#", "(C#)", "C and C++"),
    (".NET", "on .NET today", "net pay, net savings"),
    ("--force", "push --force", "force, brute force"),
    ("retry count", "max_retry_count", "count again"),
    ("shipping label", "parseShippingLabel()", "shipping"),
    ("parseLabel", "call parseLabel", "parse_label"),
    ("parse_label", "call parse_label", "parseLabel"),
    ("github actions", "GitHub Actions", "actions on github"),
    ("PowerShell", "powershell", "shell power"),
    ("email", "e-mail", "mail"),
    ("wi-fi", "WiFi", "sci-fi"),
    ("OPS-431", "see OPS-431.", "OPS-4312 and DEV-431"),
    ("#4607", "fixed by #4607", "4607 apples"),
    ("2.10.0", "v2.10.0", "v2.0.10"),
    ("3.11", "Python 3.11.7", "11 of 3"),
    ("main.py", "src/app/main.py", "main_py"),
    ("bo@example.org", "<bo@example.org>", "bo@example.com al@example.org"),
    ("https://example.org/a/b", "[x](https://example.org/a/b?c=1)", "https://example.org/b/a"),
    ("3f2a9c1", "commit 3f2a9c1d77e0", "commit 4f2a9c1"),
    ("allergies", "allergy", "galleries"),
    ("buy child", "bought children", "buys"),
    ("used", "use it", "tell us"),
    ("auth", "authentication", "south"),
    ("configurat", "configuration", "confetti"),
    ("deploymnet", "deployment", "employment"),
    ("jubernetes", "kubernetes", "juniper"),
    ("The Who", "band: The Who", "who has the keys"),
    ("ask Will", "Will, the plumber", "nobody"),
    ("りんごが好き", "りんごを買う", "みかんを買う"),
    ('NEAR(disk AND "quota* -x ^', "disk quota", "near"),
    ("what do you know about my sister?", "sister Imke", "what do you know about my job"),
    ("Versicherung", "Die Hausratversicherung", "Der Versuch"),
    ("Hausratversicherung", "Versicherung zahlen", "Haus"),
    ("umowy", "Podpisałem umowę", "umiem"),
    ("kitap", "aldığım kitabı", "kitle"),
    ("journal", "Les journaux", "jour"),
    ("quando foi a reunião", "As reuniões de maio", "Quando foi a festa de maio"),
    ("طبيب", "موعد الطبيب", "طيب"),
    ("הדרכון", "דרכון חדש", "דרך"),
    ("کلید", "كليد", "کلاه"),
    ("407", "اتاق ۴۰۷", "۴۰۸"),
    ("Koeln", "in Köln", "Kiel"),
    ("Müllraum", "im Muellraum", "Raum"),
    ("color", "her colour", "cola"),
    ("centre", "the center", "cent"),
    ("gray", "grey", "tray"),
    ("healthcare", "health care plan", "care for health"),
    ("login", "to log in", "a log"),
    ("Zahnarzt Termin", "Der Zahnarzttermin", "Der Termin"),
    ("data base", "the database", "data, and more data"),
    ("log in", "the login", "a log"),
    ("12500", "12.500 Euro", "500 Euro"),
    ("12,500", "12500", "500"),
    ("9:30", "at 09:30", "at 18:30"),
    ("ADR-7", "ADR-007", "ADR-070"),
    ("v7", "the v7.1 client", "7.1 kg"),
    ("IT ticket", "a ticket with IT", "it is a ticket, a ticket"),
    ("US visa", "her U.S. visa", "tell us of the visa"),
    ("WHO", "for the WHO", "who, who"),
    ("Will phone", "Will has a phone", "the phone will ring"),
    ("Où est le passeport ?", "Passeport : tiroir", "Je ne sais pas où est le chat"),
    ("el pasaporte", "Pasaporte: cajón", "El perro de la casa, el gato"),
    ("did the dog die", "The dog died", "The dog ran"),
    ("München", "M&uuml;nchen", "Munter"),
    ("CO2", "CO<sub>2</sub>", "CO"),
    ("unbelievable", "**un**believable", "bell"),
    ("max_retries", "max\\_retries", "max retries"),
    ("dentist", "Our dentist is now Dr Brandt, on Quay Road.", "~~Closed. The dentist is Aalto.~~"),
    ("#recipe", note("Simmer.", tags="[recipe]"), "a recipe for trouble, that recipe"),
    ("Bobby", note("Accountant.", aliases="[Bobby]"), "Sent Bobby the receipts. Bobby said so."),
    ("14th of March 2026", "2026-03-14: lease", "2026-04-14 in March"),
]


@pytest.mark.parametrize(("query", "meant", "look_alike"), MATCHES, ids=[case[0] for case in MATCHES])
def test_the_note_that_is_meant_comes_first(shared, query, meant, look_alike):
    memory, server = shared
    memory.write({"y.md": look_alike, "z.md": meant})
    assert server.find(query)[:1] == ["z.md"]


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("rent", "parents, current"),
        ("rent", "Her parents live in a different city."),
        ("parent", "It is transparent."),
        ("cart", "card"),
        ("cat", "education, category"),
        ("horse", "house"),
        ("passport", "password"),
        ("482913", "482931"),
        ("OPS-4312", "OPS-4321"),
        ("v2.1.0", "v2.0.1"),
        ("abc123def", "abc124def"),
        ("东京", "北京"),
        ("GitLab", "git"),
        ("where is my walrus", "where is my hat"),
    ],
)
def test_a_true_miss_stays_a_miss(shared, query, text):
    memory, server = shared
    memory.write({"y.md": text, "z.md": ""})
    report = server.search(query)
    assert (report["results"], report["warnings"], report["unknown_words"]) == ([], [], query.split()[-1:])


def test_foreign_stop_words_make_no_match(memory):
    memory.write({"a.md": "Der Müll ist dienstags dran.", "b.md": "Das Fahrrad ist im Keller."})
    report = memory.search("Wo ist der Reisepass?")
    assert (report["match"], report["unknown_words"]) == ("none", ["Reisepass"])
    assert memory.search("Wo ist das Fahrrad?")["match"] == "strong"


def test_another_spelling_is_the_same_word_but_a_near_one_is_a_guess(memory):
    memory.write({"a.md": "Her colour is teal. Les journaux."})
    assert [memory.search(query)["match"] for query in ("color", "journal")] == ["strong", "weak"]


def test_a_correction_is_reported_and_a_known_word_is_never_corrected(memory):
    memory.write({"a.md": note("x", tags="[dessert]")})
    assert memory.search("desert")["warnings"] == ['"desert" occurs nowhere; searched for "dessert".']
    assert memory.write({"b.md": "desert"}).find("desert") == ["b.md"]


@pytest.mark.parametrize("name", ["2026-03-04", "2026_03_04", "20260304", "2026/03/04", "4 March 2026", "Mar-4-2026"])
def test_a_date_in_a_name_is_found_however_it_is_typed(server, memory, name):
    memory.write({f"{name}.md": "x", "2026-04-03.md": "March", "2026-03-14.md": "4", "2025-03-04.md": "x"})
    for query in ("2026-03-04", "2026/3/4", "20260304", "March 4, 2026", "4th Mar 2026", "2026年3月4日"):
        assert server.find(query)[0] == f"{name}.md"
    assert set(server.find("march 4", limit=2)) == {f"{name}.md", "2025-03-04.md"}


def test_only_the_words_of_a_date_are_found_by_it(memory):
    memory.write({"2026-03-04.md": "A quiet day."})
    assert memory.search("4 March 2026 marmalade decorator 4711")["unknown_words"] == ["marmalade", "decorator", "4711"]


def test_a_phrase_never_runs_into_the_parts_of_an_identifier(memory):
    memory.write({"a.md": "Call teamLeader about red", "z.md": f"{filler(40)}The red team."})
    assert memory.find('"red team"')[0] == "z.md"


def test_a_word_is_found_as_typed_among_many_with_its_stem(server, memory):
    memory.write({f"import-{n}.md": f"# Import\nStep {n}: import the module. Import it again." for n in range(70)})
    memory.write(
        {"z.md": f"We import tea.\n{filler(100)}Our coffee importer is Zed.\n{filler(100)}" + "We import tea.\n" * 200}
    )
    for query in ("importer", '"importer"', "who is the importer"):
        [first, *rest] = server.search(query)["results"]
        assert first["path"] == "z.md" and "Zed" in first["snippet"] and rest


def test_a_pasted_paragraph_finds_its_source(memory):
    paragraph = (
        "The boiler in the cellar loses pressure each winter, and the plumber tops it up through the blue valve. "
    )
    memory.write({"boiler.md": paragraph, "garden.md": filler(5)})
    report = memory.search(paragraph + "plumper " + " ".join(f"novel{number}" for number in range(400)))
    assert (report["results"][0]["path"], report["warnings"]) == ("boiler.md", [])


@settings(max_examples=500)
@given(st.text(st.characters() | st.sampled_from("\"'*-^: \0\1\ud800猫1ſ"), min_size=1).filter(str.strip))
def test_no_query_raises(shared, query):
    memory, server = shared
    memory.write({"y.md": query.encode("utf-8", "replace")})
    assert server.search(query)["ok"]


def test_a_stop_word_that_english_shares_does_not_hide_the_language(memory):
    memory.write({"a.md": "A senha do wifi é girassol, e a chave da casa fica no vaso."})
    report = memory.search("qual a senha do wifi")
    assert (report["match"], report["unknown_words"]) == ("strong", [])
