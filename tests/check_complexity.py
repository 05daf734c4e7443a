"""Fails if a function branches too much, or too many come close: radon cc --json FILE | check_complexity.py"""

import json
import sys

LIMIT = 15
PLAIN = 10
MAX_NOT_PLAIN = 12

[blocks] = json.load(sys.stdin).values()
busy = {
    block["name"]: block["complexity"] for block in blocks if block["type"] != "class" and block["complexity"] > PLAIN
}
print(f"Complexity over {PLAIN}: {busy}")
sys.exit(len(busy) > MAX_NOT_PLAIN or max(busy.values(), default=0) > LIMIT)
