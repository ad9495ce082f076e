"""A bundle's description of itself. It names neither its model nor its version: its folder does."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, ValidationInfo, field_validator

from clickscore.bundle.metrics import TrainingMetrics
from clickscore.config import first_problem
from clickscore.errors import BundleError
from clickscore.schema import ANY_EPOCH, FORMAT_VERSION, SIDES, Schema

MANIFEST_FILE = "manifest.json"
# A server needs none of these.
PARAMETERS_FILE, REPORT_FILE = "parameters.safetensors", "report.html"
VALIDATED_FILE, LEARNED_ROWS_FILE = "validated.safetensors", "learned_rows.safetensors"
_NOT_SERVED = (PARAMETERS_FILE, REPORT_FILE, VALIDATED_FILE, LEARNED_ROWS_FILE)

T = TypeVar("T", bound=BaseModel)
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]*$")]


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class FileEntry(StoredModel):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Coverage(StoredModel):
    """Shares of a feature's values."""

    missing: float
    unseen: float


class Manifest(StoredModel):
    format_version: int = FORMAT_VERSION
    created: datetime
    trained_until: datetime | None
    held: list[str]  # why it was published without going live
    features: Schema = Field(validation_alias="schema", serialization_alias="schema")
    config: dict[str, Any]
    metrics: TrainingMetrics
    coverage: dict[str, Coverage]
    graphs: dict[str, FileName]
    files: dict[FileName, FileEntry]

    @field_validator("features")
    @classmethod
    def _as_its_format_reads(cls, schema: Schema, info: ValidationInfo) -> Schema:
        """Format 1 has its own grammar for text, and takes any number as a time."""
        if info.data.get("format_version") != 1:
            return schema
        content = schema.model_dump()
        content |= {"format_version": 1, "time_format": schema.time and ANY_EPOCH}
        for entity in content["entities"].values():
            entity["time_format"] = entity["time"] and ANY_EPOCH
        for feature in (feature for side in SIDES for feature in content[side].values()):
            feature["format"] = ANY_EPOCH if feature["type"] == "timestamp" else None
        return Schema.model_validate(content)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        return parse_stored(cls, content, MANIFEST_FILE, FORMAT_VERSION)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse((folder / MANIFEST_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @property
    def checksum(self) -> str:
        """Of what decides the scores: the served files, and the features."""
        files = [(name, self.files[name].sha256) for name in sorted(self.serving_files)]
        return hashlib.sha256(json.dumps([files, self.features.describe()]).encode()).hexdigest()[:16]

    @property
    def serving_files(self) -> list[str]:
        return [name for name in self.files if name not in _NOT_SERVED]

    def verify(self, folder: Path, names: list[str]) -> None:
        for name in names:
            if not (folder / name).is_file():
                raise BundleError(f"{name} is missing")
            size, expected = (folder / name).stat().st_size, self.files[name]
            if size != expected.bytes:
                raise BundleError(f"{name} has {size:,} bytes, not {expected.bytes:,}")
            if FileEntry.of(folder / name) != expected:
                raise BundleError(f"{name} does not match its checksum")


def parse_stored(kind: type[T], content: bytes, name: str, newest_format: int) -> T:
    """A stored JSON object, unless a later release wrote it."""
    try:
        given = json.loads(content)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict) or not isinstance(given.get("format_version"), int):
        raise BundleError(f"{name} is incomplete or corrupt")
    if given["format_version"] > newest_format:
        raise BundleError(
            f"{name} has format {given['format_version']}, and this release reads up to {newest_format}; "
            "upgrade clickscore"
        )
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise BundleError(f"{name} is not valid: {first_problem(error)}") from None
