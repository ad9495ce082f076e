"""Files under a root, on a disk or in object storage, behind one small interface.

base.py   the `Storage` protocol; a new back end implements it and is added to `open_storage`
local.py  a folder
s3.py     a prefix in an S3 bucket
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from clickscore.errors import InputError
from clickscore.storage.base import Storage
from clickscore.storage.local import LocalStorage


def is_remote(address: object) -> bool:
    """Whether an address is a URL. A `Path` never is."""
    return isinstance(address, str) and "://" in address


def open_storage(address: str | Path) -> Storage:
    """Open a folder or an s3:// address. The S3 client is imported only if it is needed."""
    if not is_remote(address):
        return LocalStorage(Path(address))
    if not str(address).startswith("s3://"):
        raise InputError(f"{str(address).partition('://')[0]}:// is not supported; use a path or s3://BUCKET/PREFIX")
    if find_spec("obstore") is None:
        raise InputError("s3:// needs the extra clickscore[s3]; in a checkout, run: pip install '.[s3]'")
    storage: Storage = import_module("clickscore.storage.s3").S3Storage(str(address))
    return storage
