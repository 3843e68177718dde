"""The progress bar."""

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock


class Bar(tqdm):
    """tqdm's bar, without its lock between processes. Making one would fix how the program starts them."""


Bar.set_lock(TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
