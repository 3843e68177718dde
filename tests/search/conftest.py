from tests.image_runs import _no_downloads, images, run, seen  # noqa: F401
from tests.search.catalogue import catalogue  # noqa: F401
