"""Draws the manual's pictures from a run, a sweep and a log: `python -m docs.images.draw`."""

import io
import re
from html import escape
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from banditfleet import judge, simulate, write_report
from tests.support.browser import chromium
from tests.support.commands import started, wait_until
from tests.support.terminal import environment, terminal

HERE = Path(__file__).parent
CELL_WIDTH, LINE_HEIGHT, MARGIN = 9, 20, 22
COLOURS = {"default": "#e6ebf0", "blue": "#56b4e9", "red": "#f5853f", "brown": "#f0e442"}
FONTS = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"


def halfway(screen):
    """The screen's cells, once a whole frame past the run's middle is on it."""
    with screen.lock:
        lines = [line.rstrip() for line in screen.cells.display]
        if not re.search(r" [5-9]\d% .*excluded  evil.* best\n", "\n".join(lines), re.S):
            return None
        height = max(y for y, line in enumerate(lines) if line) + 1
        return [[screen.cells.buffer[y][x] for x in range(len(lines[y]))] for y in range(height)]


def words(cells):
    """Each is pinned to its columns, whichever font the reader has."""
    x = 0
    for (colour, bold, blank, _), run in groupby(
        cells, lambda cell: (cell.fg, cell.bold, cell.data == " ", cell.data.isascii() or cell.data)
    ):
        text = "".join(cell.data for cell in run)
        if not blank:
            weight = ' font-weight="bold"' * bold
            yield (
                f'<text x="{x * CELL_WIDTH}" textLength="{len(text) * CELL_WIDTH}" '
                f'fill="{COLOURS[colour]}"{weight}>{escape(text)}</text>'
            )
        x += len(text)


def picture(rows):
    lines = [f'<text fill="{COLOURS["default"]}">$ banditfleet run</text>']
    lines += ["".join(words(cells)) for cells in rows]
    width, height = 80 * CELL_WIDTH + 2 * MARGIN, len(lines) * LINE_HEIGHT + 2 * MARGIN
    body = "\n".join(
        f'<g transform="translate({MARGIN} {MARGIN + 15 + y * LINE_HEIGHT})">{line}</g>'
        for y, line in enumerate(lines)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONTS}" font-size="15">\n'
        "<title>banditfleet run, with two of five machines excluded</title>\n"
        f'<rect width="100%" height="100%" rx="10" fill="#12171d"/>\n{body}\n</svg>\n'
    )


def photograph(browser, page, last, name):
    """The top of a page, down to the first element that matches `last`."""
    browser.open(page, width=900, scale=1.25)
    bottom = browser.each(last, "e.getBoundingClientRect().bottom")[0]
    shot = Image.open(io.BytesIO(browser.screenshot(bottom + 14)))
    shot.convert("RGB").quantize(256).save(HERE / name, optimize=True)


def main():
    with TemporaryDirectory() as folder:
        with terminal() as screen:
            ends = dict.fromkeys(("stdin", "stdout", "stderr"), screen.end)
            with started("run", cwd=folder, env=environment(), **ends) as process:
                rows = wait_until(lambda: halfway(screen))
                process.wait()
        (HERE / "run.svg").write_text(picture(rows), encoding="utf-8")

        [run] = Path(folder, "runs").iterdir()
        with chromium() as browser:
            photograph(browser, write_report(run), ".verdict", "report.png")
            page = judge("examples/greenhouse.csv").write_page(Path(folder, "judge.html"))
            photograph(browser, page, ".verdict", "judge.png")
            rates = {"machines.flaky.noise.rate": [0.03, 0.1, 0.2, 0.4]}
            simulate(runs=30, vary=rates, out=(sweep := Path(folder, "sweep")))
            photograph(browser, write_report(sweep), "#along", "curves.png")


if __name__ == "__main__":
    main()
