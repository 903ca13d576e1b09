"""Whether a folder has hard links, which the supervisors of a job need to agree. Object stores' mounts have none."""

import os
import tempfile
from pathlib import Path


def why_no_hard_links(folder: Path) -> str | None:
    """The system's reason, or None if it has them. Raises OSError if the folder cannot be written at all."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        try:
            os.link(file.name, f"{file.name}.link")
        except OSError as error:
            return error.strerror or type(error).__name__
        os.unlink(f"{file.name}.link")
    return None
