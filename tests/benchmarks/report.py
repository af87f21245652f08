"""How long a run's report takes to write, to open and to redraw, with a picture of it.

python -m tests.benchmarks.report RUN_DIR... [--picture FILE.png]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.analysis.browser import chromium, opened
from tests.benchmarks.throughput import PEAK, ROLLOVER

PICTURE = {"x": 0, "y": 0, "width": 1280, "height": 1225}
REDRAW = """async () => {
  const began = performance.now();
  document.querySelector("#whole").click();
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return performance.now() - began;
}"""


def measure(browser, run_dir, out, picture):
    began = time.monotonic()
    command = [sys.executable, "-c", PEAK, *ROLLOVER, "report", run_dir, "--out", out]
    said, peak_kb = subprocess.check_output(command, text=True).splitlines()
    print(f"{said}: {time.monotonic() - began:.1f} s, within {int(peak_kb) * 1024 / 1e6:.0f} MB")
    with opened(browser, out) as page:
        open_ms = page.evaluate("performance.getEntriesByType('navigation')[0].domComplete")
        if picture:
            page.screenshot(path=picture, full_page=True, clip=PICTURE)
        redraw_ms = page.evaluate(REDRAW)
    print(
        f"{out.stat().st_size / 1e6:.1f} MB; opens in {open_ms:.0f} ms, redraws in {redraw_ms:.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run_dirs", nargs="+")
    parser.add_argument("--picture", help="of the last")
    options = parser.parse_args()
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        for run_dir in options.run_dirs:
            measure(browser, run_dir, Path(folder, "report.html"), options.picture)
