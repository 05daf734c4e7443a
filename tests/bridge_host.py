"""The installed bridge under bare Node, where its life cycle can be steered."""

import json
import shutil
import subprocess

HOST = """
import { execSync } from "node:child_process";
import { pathToFileURL } from "node:url";
const { default: activate } = await import(pathToFileURL(process.env.HOME + "/.letta/mods/memfs_search.mjs"));
let tool, command;
const dispose = activate({
  capabilities: { tools: true, commands: !!process.env.COMMANDS },
  tools: { register(given) { tool = given; } },
  commands: { register(given) { command = given; } },
});
const memfs = { enabled: true, memoryDir: process.env.OWN };
const call = (args, ctx) => tool.run({ args: { files_only: true, ...args }, memfs, ...ctx });
const children = () => execSync("ps -Aww -o pid=,args=").toString().split("\\n")
  .filter((line) => line.includes(process.env.HOME) && line.includes("--letta")).map((line) => parseInt(line));
console.log(JSON.stringify(await (async () => { BODY })()));
"""


def host(memory, body, **env):
    env = memory.env | {"OWN": str(memory.root), "MEMORY_DIR": "/"} | env
    argv = [shutil.which("node"), "--input-type=module"]
    done = subprocess.run(
        argv, input=HOST.replace("BODY", body), env=env, capture_output=True, encoding="utf-8", timeout=60
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def slash(memory, *lines):
    body = f"return Promise.all({json.dumps(lines)}.map((args) => command.run({{args, memfs}})))"
    return [reply["output"] for reply in host(memory, body, COMMANDS="1")]
