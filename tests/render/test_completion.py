"""Each shell loads the generated script, and a real Tab key completes the line."""

import pytest

from rankup.cli.completion import SHELLS
from tests.support.needs import need_program
from tests.support.processes import RANKUP

# In each shell, `rankup` is a function that prints the line as it stood when Enter was pressed.
ECHO = 'rankup() { echo "<$*>"; }'
SESSIONS = {
    "bash": (["bash", "--norc", "-i"], f"source ./script; {ECHO}"),
    "zsh": (["zsh", "-f", "-i"], f'autoload -Uz compinit; compinit -uD; eval "$(<script)"; {ECHO}'),
    "fish": (["fish", "--no-config", "-i"], 'function rankup; echo "<$argv>"; end; source ./script'),
}
LINES = {
    "expl": "explain",
    "explain --red": "explain --redact",
    "explain slurm-": "explain slurm-7.out",
    "explain slurm-7.out --report old": "explain slurm-7.out --report old.html",
    "att": "attach",
    "attach --sec": "attach --seconds",
    "history --run-d": "history --run-dir",
    "causes p2p-li": "causes p2p-limit",
    "completion fi": "completion fish",
    "run --stall": "run --stall-after",
    "run --nnodes 2 tra": "run --nnodes 2 train.py",
    "run --max-restarts 3 train.py old": "run --max-restarts 3 train.py old.html",
    "demo --fault cr": "demo --fault crash",
    "bench all_red": "bench all_reduce",
    "bench all_reduce --backend gl": "bench all_reduce --backend gloo",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_options_values_and_files(shell, tmp_path, start, on_terminal):
    need_program(shell)
    generator = start(*RANKUP, "completion", shell)
    assert generator.wait() == 0, generator.output
    (tmp_path / "script").write_text(generator.stdout)
    for name in ("slurm-7.out", "old.html", "train.py"):
        (tmp_path / name).touch()
    # Without this directory, fish starts to read every manual page in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    argv, setup = SESSIONS[shell]
    home = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / ".local/share")}
    terminal = on_terminal(*argv, columns=200, **home)
    terminal.type(f"{setup}; rankup ready\n")
    terminal.wait_for("<ready>")
    for number, (typed, completed) in enumerate(LINES.items()):
        terminal.type(f"rankup {typed}\t; rankup done {number}\n")
        assert f"<{completed}>" in terminal.wait_for(f"<done {number}>")
