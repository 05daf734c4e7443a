import json
import subprocess

import anyio
import pytest
from mcp import Client, StdioServerParameters

from support import COMMAND, PROJECT, eventually, processes


@pytest.mark.parametrize(("mode", "protocol"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_list_call_bad_arguments_cancel_and_end_of_input(memory, mode, protocol):
    stuck = memory.home / "bin/qmd"  # The real one cannot be made to hang.
    stuck.parent.mkdir()
    stuck.write_text("#!/bin/sh\nsleep 600\n")
    stuck.chmod(0o755)
    env = {"HOME": str(memory.home), "PATH": f"{stuck.parent}:/usr/bin:/bin", "QMD_EMBED_MODEL": str(stuck)}
    arguments = [COMMAND[1], "--mcp", "--memory-dir", str(memory.write({"a.md": "A kestrel."}).root)]

    async def converse():
        async with Client(StdioServerParameters(command=COMMAND[0], args=arguments, env=env), mode=mode) as client:
            assert client.protocol_version == protocol
            [tool] = (await client.list_tools()).tools
            assert (await client.call_tool(tool.name, {"query": "x", "limit": "many"})).is_error
            async with anyio.create_task_group() as calls:
                calls.start_soon(client.call_tool, tool.name, {"query": "x", "mode": "hybrid"})
                assert await anyio.to_thread.run_sync(eventually, lambda: processes(stuck))
                calls.cancel_scope.cancel()
            assert "A kestrel." in (await client.call_tool(tool.name, {"query": "kestrel"})).content[0].text
            assert not processes(stuck)

    anyio.run(converse)
    assert eventually(lambda: not processes(memory.root))


OLD_CLIENT = """
import { Client } from "mcp-2025-03-26/client/index.js";
import { StdioClientTransport } from "mcp-2025-03-26/client/stdio.js";
const [command, ...args] = JSON.parse(process.env.SERVER), client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args }));
console.log((await client.callTool({ name: "memfs_search", arguments: { query: "kestrel" } })).content[0].text);
await client.close();
"""


def test_a_client_of_march_2025_connects(memory):
    server = [*COMMAND, "--mcp", "--memory-dir", str(memory.write({"a.md": "A kestrel."}).root)]
    options = {"env": memory.env | {"SERVER": json.dumps(server)}, "cwd": PROJECT / ".cache/node", "text": True}
    assert "A kestrel." in subprocess.check_output(
        ["node", "--input-type=module"], input=OLD_CLIENT, timeout=60, **options
    )
