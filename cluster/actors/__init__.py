"""Thin Ray actors: each does what it is told, and reports.

They import torch only inside their own processes, so that the driver never pays for it. Work that
can fail on a user's input is in `start`, whose error reaches the driver as itself.
"""

import gc


def import_libraries() -> None:
    """Imports torch and transformers, whose objects live as long as the process does.

    The collector skips them, as searching them for cycles takes a quarter of the import's time.
    """
    gc.disable()
    try:
        import rollouts.models.loading  # noqa: F401

        gc.freeze()
    finally:
        gc.enable()
