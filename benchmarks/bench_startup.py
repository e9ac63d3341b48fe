"""`gpuprobe --help` beside the help of a Typer app with one command."""

import sys

from harness import GPUPROBE, alternate, record, run_process

ONE_COMMAND = """
import typer
app = typer.Typer({})
@app.command()
def hello(name: str = "you"): ...
app()
"""


def peer(settings: str):
    return run_process([sys.executable, "-c", ONE_COMMAND.format(settings), "--help"])


if __name__ == "__main__":
    times = alternate(
        {
            "ours": lambda: run_process([*GPUPROBE, "--help"]),
            "default": lambda: peer(""),
            "plain": lambda: peer("rich_markup_mode=None"),
        },
        repeats=15,
    )
    for kind in ("default", "plain"):
        detail = f"{times['ours'] * 1e3:.0f} ms against {times[kind] * 1e3:.0f} ms"
        name = f"--help, of a one-command Typer app's with {kind} help"
        record(name, times["ours"] / times[kind], at_most=2, detail=detail)
