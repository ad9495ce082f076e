"""The body of `POST /predict`, and of its reply."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from clickscore.bundle.manifest import Manifest
from clickscore.errors import InputError, TooLarge, did_you_mean
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT

T = TypeVar("T")

# The documented limits on a request. More of each serves larger requests, and lets one caller take more of a worker's
# memory and time.
MAX_CANDIDATES = 10_000
MAX_BODY_BYTES = 8 * 2**20
MAX_TIMEOUT_MS = 60_000
MAX_OBJECTS = 500_000  # arrays and objects in one body: 8 MiB of "{}," would take 200 MB to hold

REPLY_FIELDS = {LOGIT: "scores", CONVERSION_LOGIT: "conversions"}  # by the graph's output

_GZIP_MAGIC = b"\x1f\x8b"


class PredictRequest(Struct, forbid_unknown_fields=True, gc=False):
    """One context, and the candidates to score for it."""

    candidates: Annotated[list[Any], Meta(description="Each is the candidates' one key, or an object of values.")]
    model: Annotated[str | None, Meta(description="Optional only if the server was started with --model.")] = None
    context: Annotated[dict[str, Any], Meta(description="Values that all candidates share.")] = {}
    version: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(description="A loaded version.")] = None
    timeout_ms: Annotated[Annotated[float, Meta(gt=0)] | None, Meta(description="The deadline.")] = None
    routing_key: Annotated[str | int | None, Meta(description="What a canary sticks to.")] = None


class PredictReply(Struct, omit_defaults=True, gc=False):
    """The candidates' scores, with warnings about the features behind them where there are any."""

    model: str
    version: int
    scores: Annotated[list[float], Meta(description="Click probabilities, in the order of the candidates.")]
    conversions: Annotated[
        list[float] | None, Meta(description="Probabilities of a conversion given a click, if the version has them.")
    ] = None
    missing: Annotated[dict[str, list[Any]] | None, Meta(description="Keys that the store lacks, by entity.")] = None
    invalid: Annotated[dict[str, list[Any]] | None, Meta(description="Keys whose record is bad, by entity.")] = None
    incomplete: Annotated[dict[str, list[str]] | None, Meta(description="Columns that a record lacks.")] = None
    ignored: Annotated[list[str] | None, Meta(description="Names that this version does not use.")] = None
    degraded: Annotated[bool, Meta(description="The store was down, so its values count as missing.")] = False
    stale_history: Annotated[float | None, Meta(description="Seconds since the last refresh, if too many.")] = None


_decode = msgspec.json.Decoder(PredictRequest).decode
encode_json = msgspec.json.Encoder().encode


def reply_outputs(manifest: Manifest) -> list[str]:
    """The fields of a version's replies that have a probability for each candidate."""
    return [REPLY_FIELDS[output] for output in manifest.outputs]


def parse_request(body: bytes) -> PredictRequest:
    request = decode_body(_decode, body)
    check_candidate_count(len(request.candidates))
    return request


def check_candidate_count(candidates: int) -> None:
    if candidates > MAX_CANDIDATES:
        raise TooLarge(f"{candidates:,} candidates are over the limit of {MAX_CANDIDATES:,}; split the request")


def decode_body(decode: Callable[[bytes], T], body: bytes) -> T:
    """Run a JSON decoder on a body, and turn its errors into ones that name the remedy."""
    if len(body) > 2 * MAX_OBJECTS and body.count(b"{") + body.count(b"[") > MAX_OBJECTS:
        raise TooLarge(
            f"the body holds over {MAX_OBJECTS:,} arrays and objects; the limit is {MAX_CANDIDATES:,} candidates"
        )
    try:
        return decode(body)
    except msgspec.ValidationError as error:
        message = str(error)[:300].replace("`$.", "`")
        unknown = message.partition("unknown field `")[2].rstrip("`")
        hint = did_you_mean(unknown, PredictRequest.__struct_fields__) if unknown else ""
        raise InputError(f"the request is not valid: {message}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if body.startswith(_GZIP_MAGIC):
            raise InputError("the body is compressed with gzip; send the header 'Content-Encoding: gzip'") from None
        raise InputError(f"the body is not valid JSON ({error}); write NaN or an unknown value as null") from None
    except RecursionError:
        raise InputError("the body is nested too deeply; a value is at most a list or a map of single values") from None
