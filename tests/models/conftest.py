from tests.image_runs import _no_downloads, images, run, seen  # noqa: F401
