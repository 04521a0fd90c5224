"""The logger and the progress bars, both on standard error.

Only the command line shows `log.info`. `log.warning` also reaches Python callers.
"""

import logging
from collections.abc import Iterable
from functools import cache
from threading import RLock
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("comodal")


def track_progress[T](
    description: str, items: Iterable[T] | None = None, *, total: float | None = None, unit: str = "rows"
) -> tqdm[T]:
    """Return a progress bar that appears only on a terminal, and only after the first second."""
    return _get_bar_class()(
        items, description, total, unit=f" {unit}", unit_scale=True, delay=1, leave=False, disable=None
    )


@cache
def _get_bar_class() -> type[tqdm]:
    from tqdm import tqdm

    class ProgressBar(tqdm):
        """It has a lock of its own, because tqdm's is for processes and starts a helper process."""

    ProgressBar.set_lock(RLock())
    return ProgressBar
