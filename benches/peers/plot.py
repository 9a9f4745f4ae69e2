"""Draws the table that `compare --ours` prints as an SVG of ringfuse's lead over the best peer.

usage: plot.py < table.tsv > plot.svg
The table may also have rows for other collectives, whose first column then names the collective.
"""

import csv
import math
import sys
from html import escape

ROW, LEFT, PARITY, OCTAVE = 30, 170, 400, 80


def label(workload: str) -> str:
    if not workload.isdigit():
        return workload
    power = min(int(math.log2(max(int(workload), 1))) // 10, 3)
    return f"allreduce {int(workload) / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def text(x: float, y: int, anchor: str, content: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(y: int, row: dict[str, str]) -> list[str]:
    workload, ours = row.pop("microseconds"), float(row.pop("ringfuse"))
    best, peer = min((float(t), peer) for peer, t in row.items() if not peer.startswith("limit"))
    length = OCTAVE * math.log2(best / ours)
    wins = length >= 0
    verdict = f"{best / ours:.1f}× {peer}'s speed" if wins else f"{ours / best:.1f}× {peer}'s time"
    return [
        text(LEFT, y + 16, "end", label(workload)),
        f'<rect x="{PARITY + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}" height="22"'
        f' fill="{"#2a7ab9" if wins else "#c0633a"}"/>',
        text(PARITY + max(length, 0) + 8, y + 16, "start", verdict),
    ]


def main() -> None:
    rows = list(csv.DictReader(sys.stdin, delimiter="\t"))
    height = 55 + ROW * len(rows)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}"')
    print(' font-family="sans-serif" font-size="14">')
    print('<rect width="100%" height="100%" fill="white"/>')
    print(text(360, 24, "middle", "ringfuse against the fastest MPI, on 2 ranks"))
    for index, row in enumerate(rows):
        print(*bar(45 + ROW * index, row), sep="\n")
    print(f'<path d="M{PARITY} 38V{height - 10}" stroke="black"/></svg>')


if __name__ == "__main__":
    main()
