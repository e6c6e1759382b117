"""Goes back to a record's backup if a power cut has torn it. See `connections`."""

import shutil
from contextlib import closing
from pathlib import Path

from banditfleet.record.connections import backup_of
from banditfleet.record.database import Database
from banditfleet_core.errors import InputError
from banditfleet_core.files import replacing


def recover(path: Path) -> None:
    """Call it under the folder's lock. The damaged file is kept, under another name."""
    backup = backup_of(path)
    if _is_whole(path) or not _is_whole(backup):
        return
    with replacing(Path(f"{path}-damaged")) as draft:
        shutil.copyfile(path, draft)
    Path(f"{path}-journal").unlink(missing_ok=True)
    with replacing(path) as draft:
        shutil.copyfile(backup, draft)


def _is_whole(path: Path) -> bool:
    """As a writer, since only that applies the journal, which a power cut may have left stale."""
    try:
        with closing(Database(path, writable=True)) as database:
            database.check()
            database.check_pages()
            return not database.is_empty
    except InputError:
        return False
