"""Where the patches to Paddle's binary may be applied."""

from __future__ import annotations

import paddle

CHECKED_RELEASES = ("3.3.1",)
"""They rely on the layout of C++ objects, so a wrong guess would corrupt memory."""


def require_checked_release() -> None:
    """Raise `ValueError` on a Paddle that the patches were not checked on."""
    if paddle.__version__ not in CHECKED_RELEASES:
        raise ValueError(
            f"the patch for that was checked on {' and '.join(CHECKED_RELEASES)}, "
            f"and this is {paddle.__version__}"
        )
