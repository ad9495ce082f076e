"""Filling, securing and watching a test's Redis."""

import asyncio
import re
import subprocess

from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.store import RedisStore
from tests.support import shop
from tests.support.helpers import ok
from tests.support.processes import ROOT


def mgets(redis):
    """How many MGET commands Redis has run."""
    return redis.client.info("commandstats").get("cmdstat_mget", {"calls": 0})["calls"]


def add_documented_users(redis):
    """Create the ACL users that docs/redis.md shows."""
    for line in re.findall(r"^ACL SETUSER .*", (ROOT / "docs/redis.md").read_text(), re.MULTILINE):
        redis.client.execute_command(*line.replace("PASSWORD", "s3cret").split())


def as_user(url, role):
    """`url` with the login of a documented user: `role` is "serve" or "load"."""
    return re.sub(r"://([^@]*@)?", f"://clickscore-{role}:s3cret@", url)


def refusals(redis):
    """What the ACL has denied, but for CLIENT SETINFO, whose refusal the client ignores."""
    return {entry["object"] for entry in redis.client.acl_log()} - {"client|setinfo"}


def certify(folder, name, subject):
    """Make a self-signed certificate, NAME.pem, and return the options that have Redis use it."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    about = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}", "-days", "1", "-nodes"]
    openssl = ["openssl", "req", "-x509", "-newkey", "rsa:2048", *about, "-keyout", key, "-out", certificate]
    subprocess.run(openssl, check=True, capture_output=True)
    return ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]


def with_store(url, use):
    """Run the coroutine function `use` on a new RedisStore, and return its result."""

    async def run():
        store = RedisStore(RedisAddress(url, "features"), 20_000)
        try:
            return await use(store)
        finally:
            await store.close()

    return asyncio.run(run())


def load_shop(url, trained):
    """Load the table of each of the shop's entities, from the folder `trained`."""
    for entity, key in shop.KEYS.items():
        ok("features", "load", entity, trained / f"{entity}.csv", "--key", key, "--redis", url)
