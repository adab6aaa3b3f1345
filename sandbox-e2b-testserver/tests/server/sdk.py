"""Drives the server named by E2B_API_URL and E2B_SANDBOX_URL with the official SDK."""

from e2b import (
    CommandExitException,
    FileType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
)


def commands(sandbox: Sandbox) -> None:
    result = sandbox.commands.run('echo "$GREETING $(whoami) $PWD"; echo problem >&2', timeout=0)
    assert (result.stdout, result.stderr) == ("hello user /home/user\n", "problem\n"), result
    assert sandbox.commands.run("id -u", user="root", timeout=0).stdout == "0\n"
    try:
        sandbox.commands.run("exit 3", timeout=0)
    except CommandExitException as error:
        assert error.exit_code == 3
    else:
        raise AssertionError("exit 3 was taken for success")

    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    assert cat.pid in [process.pid for process in sandbox.commands.list()]
    sandbox.commands.send_stdin(cat.pid, "typed")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "typed"
    assert sandbox.commands.run("exec sleep 600", background=True, timeout=0).kill()


def files(sandbox: Sandbox) -> None:
    data = bytes(range(256)) * 100
    assert sandbox.files.write("a/b.bin", data).path == "/home/user/a/b.bin"
    assert sandbox.files.read("a/b.bin", format="bytes") == data
    assert sandbox.files.make_dir("a/folder") and not sandbox.files.make_dir("a/folder")
    sandbox.files.rename("a/b.bin", "a/c.bin")
    listing = [(entry.name, entry.type, entry.owner) for entry in sandbox.files.list("a")]
    assert listing == [("c.bin", FileType.FILE, "user"), ("folder", FileType.DIR, "user")], listing
    sandbox.files.remove("a")
    assert not sandbox.files.exists("a")


def terminal(sandbox: Sandbox) -> None:
    shell = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sandbox.pty.resize(shell.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(shell.pid, b"stty size; exit 0\n")
    screen: list[bytes] = []
    shell.wait(on_pty=screen.append)
    assert b"30 100" in b"".join(screen), screen


def listed(metadata: dict[str, str]) -> set[str]:
    pages = Sandbox.list(SandboxQuery(metadata=metadata))
    found: set[str] = set()
    while pages.has_next:
        found.update(item.sandbox_id for item in pages.next_items())
    return found


def main() -> None:
    label = {"job": "a b:c&d"}
    sandbox = Sandbox.create("base", timeout=1800, metadata=label, envs={"GREETING": "hello"})
    other = Sandbox.create("base", timeout=1800)
    assert sandbox.is_running()
    commands(sandbox)
    files(sandbox)
    terminal(sandbox)
    assert listed({}) == {sandbox.sandbox_id, other.sandbox_id}
    assert listed(label) == {sandbox.sandbox_id}

    sandbox.set_timeout(1900)
    sandbox.files.write("kept.txt", "kept")
    sandbox.pause()
    assert sandbox.get_info().state == SandboxState.PAUSED and not sandbox.is_running()
    resumed = Sandbox.connect(sandbox.sandbox_id, timeout=1800)
    assert resumed.commands.run("cat kept.txt", timeout=0).stdout == "kept"

    assert resumed.kill() and other.kill() and not other.kill()
    try:
        Sandbox.connect(sandbox.sandbox_id)
    except NotFoundException:
        print("passed")


main()
