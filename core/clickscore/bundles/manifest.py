"""A bundle's description of itself. It names neither its model nor its version: its folder does."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from clickscore.errors import BundleError
from clickscore.schema import Schema
from clickscore.settings import first_problem

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
PARAMETERS_FILE, REPORT_FILE = "parameters.safetensors", "report.html"  # a server needs neither

FileName = Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]*$")]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class FileEntry(Part):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Coverage(Part):
    """Shares of a feature's values."""

    missing: float
    unseen: float


class Manifest(Part):
    format_version: int = FORMAT_VERSION
    created: datetime
    trained_until: datetime | None
    held: list[str]  # why it was published without going live
    features: Schema = Field(validation_alias="schema", serialization_alias="schema")
    config: dict[str, Any]
    metrics: dict[str, Any]
    coverage: dict[str, Coverage]
    graphs: dict[str, FileName]
    files: dict[FileName, FileEntry]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_versioned(folder / MANIFEST_FILE, FORMAT_VERSION))
        except ValidationError as error:
            raise BundleError(f"{MANIFEST_FILE} is not valid: {first_problem(error)}") from None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @property
    def serving_files(self) -> list[str]:
        return [name for name in self.files if name not in (PARAMETERS_FILE, REPORT_FILE)]

    def verify(self, folder: Path, names: list[str]) -> None:
        for name in names:
            if not (folder / name).is_file():
                raise BundleError(f"{name} is missing")
            size, expected = (folder / name).stat().st_size, self.files[name]
            if size != expected.bytes:
                raise BundleError(f"{name} has {size:,} bytes, not {expected.bytes:,}")
            if FileEntry.of(folder / name) != expected:
                raise BundleError(f"{name} does not match its checksum")


def read_versioned(path: Path, newest_format: int) -> dict[str, Any]:
    """A stored JSON object, unless a later release wrote it."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise BundleError(f"{path.name} is incomplete or corrupt")
    if content["format_version"] > newest_format:
        raise BundleError(
            f"{path.name} has format {content['format_version']}, and this release reads up to "
            f"{newest_format}; upgrade clickscore"
        )
    return content
