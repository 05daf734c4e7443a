"""Generated memories: invented words with Zipf's frequencies among English stop words, in notes of about 3 kB."""

import itertools
import random
import subprocess

from support import note

STOP_WORDS = "the a to of and in is it for on with that was when not but we you".split()
SYLLABLES = [start + vowel + end for start in "bdfgklmnprstv" for vowel in "aeiou" for end in ("", "n", "r", "l")]


class Writer:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.words = ["".join(self.chance.choices(SYLLABLES, k=self.chance.randint(2, 3))) for _ in range(20_000)]
        self.weights = list(itertools.accumulate(1 / rank for rank in range(10, len(self.words) + 10)))

    def phrase(self, length):
        words = self.chance.choices(self.words, cum_weights=self.weights, k=length)
        return " ".join(self.chance.choice(STOP_WORDS) if self.chance.random() < 0.4 else word for word in words)

    def paragraph(self):
        return " ".join(self.phrase(self.chance.randint(6, 18)).capitalize() + "." for _ in range(4))

    def chinese(self, length):
        return "".join(chr(0x4E00 + int(self.chance.paretovariate(0.5)) % 3000) for _ in range(length))

    def note(self, number, size):
        paragraphs = [self.paragraph() for _ in range(size // 300)] + [self.chinese(100)] * (number % 10 == 0)
        body = f"# {self.phrase(4)}\nTicket OPS-{number}.\n\n" + "\n\n".join(paragraphs)
        return note(body, description=self.phrase(6), type=f"kind{number % 7}")

    def fill(self, memory, count, size=2700):
        memory.write({f"topic-{n % (count // 30 + 1)}/note-{n}.md": self.note(n, size) for n in range(count)})
        return memory.write({f"assets/{n}.txt": self.paragraph() for n in range(5)})

    def add_history(self, memory, commits):
        """Each commit rewrites one of twenty small notes; the last one is missing from the remote."""
        memory.commit({})
        stream = []
        for number in range(commits):
            stream += ["commit refs/heads/main", f"committer A <a@example.org> {1767300000 + number} +0000"]
            stream += ["data <<END", self.phrase(6), "END"]
            stream += ["from refs/heads/main^0"] * (not number)
            stream += [f"M 100644 inline log/{number % 20}.md", "data <<END", self.paragraph(), "END", ""]
        options = {"cwd": memory.root, "env": memory.env, "text": True, "check": True}
        subprocess.run(["git", "fast-import", "--quiet"], input="\n".join(stream), **options)
        memory.git("reset", "--hard")
        memory.git("update-ref", "refs/remotes/origin/main", "HEAD~")
