"""Where the project is, and how to run its command in another process."""

import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "easydub_store"]
TEST_DATA = REPOSITORY / "tests/data"
