"""Decide which files in a table's folder are *parts*, which hold its rows, and refuse folders that would mislead."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

from clickscore.errors import InputError

_UNFINISHED = re.compile(
    r"(\.(te?mp|partial|filepart|crdownload|inprogress|bak|orig|swp|_COPYING_)|\.inprogress\..*|\.[a-z]+\.part|~)$|^~\$"
    r"|\.(csv|tsv|jsonl?|parquet|gz)\.(?=[0-9]*[A-F])[0-9A-F]{8}$",  # the last is the AWS command line's download
    re.IGNORECASE,
)
_SIDECAR = re.compile(
    r"\.(metadata|pbtxt|crc|md5|sha1|sha256|md|ya?ml)$|manifest(\.json)?$|^([0-9a-f-]{36}-)?manifest\.csv$|\$folder\$$"
    r"|^(readme|license|thumbs\.db|desktop\.ini|(schema|metadata)\.json)(\.txt)?$",
    re.IGNORECASE,
)
# Their folders keep the files of deleted and replaced rows, and only their logs say which those are.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata": "Iceberg"}


def is_part(path: str, size: int, pattern: str) -> bool:
    """Whether a file holds rows: it is not empty, hidden, unfinished or a sidecar such as a checksum.

    `path` starts below the pattern's fixed folder. A name that the pattern itself spells out is never left out.
    """
    pattern_names, names = pattern.split("/"), path.split("/")
    if not size or any(is_hidden(name) and name not in pattern_names for name in names):
        return False
    return not any(rule.search(names[-1]) and not rule.search(pattern_names[-1]) for rule in (_UNFINISHED, _SIDECAR))


def is_hidden(name: str) -> bool:
    """Whether a name is that of Spark's or Hive's own files, such as _SUCCESS or .part.crc. _day=1 is a partition."""
    return name.startswith(".") or (name.startswith("_") and ("=" not in name or name.startswith("_tmp")))


def refuse_table_formats(paths: Iterable[str], names_in: Callable[[str], Collection[str]], root: str = "") -> None:
    """Raise InputError if a Parquet file is inside a Delta Lake, Hudi or Iceberg table.

    `names_in` lists a folder, and gives nothing for one that is not there.
    """
    folders = {folder for path in paths if path.endswith(".parquet") for folder in PurePosixPath(path).parents}
    for folder in sorted(folders):
        for marker, name in _TABLE_FORMATS.items():
            found = names_in(str(folder / marker))
            if any(marker != "metadata" or entry.endswith(".metadata.json") for entry in found):
                raise InputError(
                    f"{root}{folder} is a table of {name}, whose folder also holds deleted rows; "
                    "export its current rows as plain Parquet"
                )


def refuse_copies(addresses: Collection[str]) -> None:
    """Raise InputError for a file beside its compressed copy, which would give each row twice."""
    for address in addresses:
        if (plain := re.sub(r"\.(gz|bz2|xz|zst)$", "", address)) != address and plain in addresses:
            raise InputError(f"{plain} and {address} look like the same rows twice; remove one, or name the files")
