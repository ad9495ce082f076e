"""A bundle's manifest.json, and the parsing of stored JSON."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, ValidationInfo, field_validator

from clickscore.bundle.metrics import TrainingMetrics
from clickscore.config import first_problem
from clickscore.errors import BundleError
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.schema import ANY_EPOCH, FORMAT_VERSION, SIDES, Schema

MANIFEST_FILE = "manifest.json"
# A server needs none of these.
PARAMETERS_FILE = "parameters.safetensors"  # the PyTorch weights
REPORT_FILE = "report.html"
VALIDATED_FILE = "validated.safetensors"  # the weights from before a refit on the validation rows
LEARNED_ROWS_FILE = "learned_rows.safetensors"  # which rows of the log the model was trained on
_NOT_SERVED = (PARAMETERS_FILE, REPORT_FILE, VALIDATED_FILE, LEARNED_ROWS_FILE)

T = TypeVar("T", bound=BaseModel)
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]*$")]


class StoredModel(BaseModel):
    """The base of pydantic models that are stored as JSON. Their field names are part of the stored format."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class FileEntry(StoredModel):
    """The size and checksum of one of a bundle's files."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Coverage(StoredModel):
    """The shares of a feature's values that were missing, and that were not in its vocabulary."""

    missing: float
    unseen: float


class Manifest(StoredModel):
    """A bundle's description of itself. It names neither its model nor its version: its folder does."""

    format_version: int = FORMAT_VERSION
    created: datetime
    trained_until: datetime | None
    held: list[str]  # why it was published without going live
    features: Schema = Field(validation_alias="schema", serialization_alias="schema")
    config: dict[str, Any]  # the training config
    metrics: TrainingMetrics
    coverage: dict[str, Coverage]
    graphs: dict[str, FileName]  # by role: rows, slate, tower or head, perhaps with _int8 or _float16
    files: dict[FileName, FileEntry]

    @field_validator("features")
    @classmethod
    def _apply_format_1_rules(cls, schema: Schema, info: ValidationInfo) -> Schema:
        """Mark a format 1 schema as such. That format has its own grammar for text, and takes any number as a time."""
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
        """A digest of what decides the scores: the served files and the schema."""
        files = [(name, self.files[name].sha256) for name in sorted(self.serving_files)]
        return hashlib.sha256(json.dumps([files, self.features.describe()]).encode()).hexdigest()[:16]

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the logits that its graphs give."""
        return (LOGIT, CONVERSION_LOGIT) if self.config.get("data", {}).get("conversion") else (LOGIT,)

    @property
    def serving_files(self) -> list[str]:
        """The files that a server needs, besides the manifest."""
        return [name for name in self.files if name not in _NOT_SERVED]

    def verify(self, folder: Path, names: list[str]) -> None:
        """Raise BundleError unless each named file in `folder` has its recorded size and checksum."""
        for name in names:
            if not (folder / name).is_file():
                raise BundleError(f"{name} is missing")
            size, expected = (folder / name).stat().st_size, self.files[name]
            if size != expected.bytes:
                raise BundleError(f"{name} has {size:,} bytes, not {expected.bytes:,}")
            if FileEntry.of(folder / name) != expected:
                raise BundleError(f"{name} does not match its checksum")


def parse_stored(model_type: type[T], content: bytes, name: str, newest_format: int) -> T:
    """Parse the stored JSON file `name`. Raises BundleError if it is invalid, or if a later release wrote it."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or not isinstance(parsed.get("format_version"), int):
        raise BundleError(f"{name} is incomplete or corrupt")
    if parsed["format_version"] > newest_format:
        raise BundleError(
            f"{name} has format {parsed['format_version']}, and this release reads up to {newest_format}; "
            "upgrade clickscore"
        )
    try:
        return model_type.model_validate(parsed)
    except ValidationError as error:
        raise BundleError(f"{name} is not valid: {first_problem(error)}") from None
