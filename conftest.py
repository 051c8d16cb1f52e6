import os
import tempfile

pytest_plugins = ["tests.support.ranks", "tests.support.sampling"]

# Rates that the tests measure, under load, must not become the user's.
_cache = tempfile.TemporaryDirectory(prefix="pp-cache-")
os.environ.setdefault("PADDLE_PP_CACHE", _cache.name)
