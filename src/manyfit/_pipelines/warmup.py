from .._jit.decorators import ENTRIES


def warmup() -> None:
    """Compile every kernel and cache it on disk, so that no later process waits.

    Run it when building a container image. The cache suits only the kind of processor that made
    it. A model for `curve_fit` is still compiled by each process that uses it.
    """
    for entry in ENTRIES:
        entry.compile()
