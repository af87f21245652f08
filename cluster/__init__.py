"""The only code that imports Ray: actors, their placement, and the loop that drives them."""

import os

# Ray reads these as it is imported, so they are set before any module here can import it. The
# second makes a Ray that this process starts take the loopback address, on every system.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # what environments print may go to a file
