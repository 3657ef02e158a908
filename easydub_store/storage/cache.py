import os
from pathlib import Path


def cache_folder() -> Path:
    if home := os.environ.get("XDG_CACHE_HOME"):
        return Path(home, "easydub-store")
    import platformdirs

    return platformdirs.user_cache_path("easydub-store", appauthor=False)
