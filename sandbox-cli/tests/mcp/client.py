"""Drives `sandbox mcp` with the official MCP client. Usage: client.py SANDBOX BACKEND [FLAG...]."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from mcp import Client, StdioServerParameters, stdio_client

SANDBOX, BACKEND, *FLAGS = sys.argv[1:]
PATIENCE_SECONDS = 120

MODULE = "def median(numbers):\n    return sorted(numbers)[len(numbers) // 2]\n"
TEST = """import unittest
from stats import median

class Median(unittest.TestCase):
    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
"""


@dataclass
class Server:
    client: Client
    log: Path

    async def call(self, tool: str, fails: bool = False, **arguments: object) -> str:
        result = await self.client.call_tool(tool, arguments)
        text: str = result.content[0].text
        assert result.is_error == fails, f"{tool} {arguments}: {text}"
        return text

    def sandbox_id(self) -> str:
        return [line.split()[1] for line in self.log.read_text().splitlines() if line.startswith("serving ")][
            -1
        ]


def cli(*arguments: str) -> str:
    return subprocess.run(
        [SANDBOX, *arguments, "--backend", BACKEND], check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def is_listed(sandbox_id: str) -> bool:
    return json.dumps(sandbox_id) in cli("ps", "--json")


async def eventually(what: str, holds: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not await holds():
        assert time.monotonic() < deadline, f"it never happened that {what}"
        await asyncio.sleep(0.1)


async def wait_until_removed(sandbox_id: str) -> None:
    async def removed() -> bool:
        return not is_listed(sandbox_id)

    await eventually("the sandbox was removed", removed)


@asynccontextmanager
async def serve(*flags: str) -> AsyncIterator[Server]:
    arguments = ["mcp", "--backend", BACKEND, *FLAGS, *flags]
    parameters = StdioServerParameters(command=SANDBOX, args=arguments, env=dict(os.environ))
    with tempfile.NamedTemporaryFile("w") as log:
        try:
            async with Client(stdio_client(parameters, errlog=log)) as client:
                server = Server(client, Path(log.name))
                yield server
                assert is_listed(server.sandbox_id())
            await wait_until_removed(server.sandbox_id())
        except BaseException:
            sys.stderr.write(Path(log.name).read_text())
            raise


async def mend_a_project(server: Server) -> None:
    tools = {tool.name: tool for tool in (await server.client.list_tools()).tools}
    assert len(tools) == 11 and tools["search"].annotations.read_only_hint
    settable = {name for tool in tools.values() for name in tool.input_schema["properties"]}
    assert not settable & {"profile", "image", "memory", "network", "env"}

    await server.call("write_file", path="project/stats.py", content=MODULE)
    await server.call("write_file", path="project/test_stats.py", content=TEST)
    failing = await server.call("run_command", command="python3 -m unittest", cwd="project")
    assert "3 != 2.5" in failing and failing.endswith("[Exit code 1.]"), failing
    assert await server.call("search", pattern=r"def\s+median\b") == "project/stats.py:1:def median(numbers):"
    assert "2\t    return sorted" in await server.call("read_file", path="project/stats.py")
    assert "more than once" in await server.call(
        "edit_file", fails=True, path="project/stats.py", old_text="numbers", new_text="values"
    )
    await server.call(
        "edit_file",
        path="project/stats.py",
        old_text="return sorted(numbers)[len(numbers) // 2]",
        new_text="s, middle = sorted(numbers), len(numbers) // 2\n    return (s[middle] + s[~middle]) / 2",
    )
    passing = await server.call("run_command", command="python3 -m unittest", cwd="project")
    assert passing.endswith("OK\n[Exit code 0.]"), passing


async def cancel_a_command(server: Server) -> None:
    # The command holds a lock for as long as it lives, which needs no view of its process.
    name = secrets.token_hex(4)
    command = f"flock {name} sh -c ': >{name}.held; exec sleep 3000'"
    call = asyncio.create_task(server.call("run_command", command=command, timeout_seconds=600))

    async def started() -> bool:
        return f"{name}.held" in await server.call("list_files")

    async def stopped() -> bool:
        probe = await server.call(
            "start_process", command=f"flock -n {name} echo free || echo held", wait_seconds=60
        )
        return "free" in probe

    await eventually("the command started", started)
    assert not await stopped()
    call.cancel()
    await eventually("the cancelled command stopped", stopped)


async def main() -> None:
    async with serve("--allow", "listed.invalid") as server:
        await mend_a_project(server)
        await cancel_a_command(server)
        fetch = "python3 -c 'import urllib.request as r; r.urlopen(\"http://unlisted.invalid/\")'"
        assert "network policy refused: unlisted.invalid" in await server.call("run_command", command=fetch)
        await server.call("start_process", command="sleep 3000", wait_seconds=0)

    async with serve("--persistent-shell", "--allow", "listed.invalid") as server:
        await server.call("run_command", command="mkdir deep && cd deep && export NAME=kept")
        assert (
            await server.call("run_command", command='echo "${PWD##*/} $NAME"') == "deep kept\n[Exit code 0.]"
        )
        assert "network policy refused: unlisted.invalid" in await server.call("run_command", command=fetch)
        assert "The shell was restarted" in await server.call("run_command", command="exit 3")
        await cancel_a_command(server)
        assert "The shell was restarted" in await server.call("run_command", command="true")

        cli("rm", server.sandbox_id())
        assert "The sandbox was lost" in await server.call("list_files", fails=True)
        assert await server.call("list_files") == "[Empty.]"

    for ending in (signal.SIGTERM, signal.SIGKILL):
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [SANDBOX, "mcp", "--backend", BACKEND, *FLAGS], stdin=pipe, stderr=pipe
        ) as process:
            assert process.stderr is not None
            sandbox_id = (
                next(line for line in process.stderr if line.startswith(b"serving ")).split()[1].decode()
            )
            process.send_signal(ending)
            assert process.wait(PATIENCE_SECONDS) == (0 if ending == signal.SIGTERM else -ending)
        cli("gc")
        await wait_until_removed(sandbox_id)


asyncio.run(main())
