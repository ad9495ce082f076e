"""Random commands, publications and faults, against the real repository, commands and poller, with simulated loads."""

import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from clickscore.bundle.manifest import FileEntry, Manifest
from clickscore.errors import ClickscoreError
from clickscore.registry.catalog import Catalog
from clickscore.registry.operations import REMEMBERED_DELETED_VERSIONS, RolloutCommands
from clickscore.registry.policy import Roles, VersionId, next_step
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout
from clickscore_service.lifecycle.scan import GRACE_SECONDS, ModelScan, scan_model
from clickscore_service.lifecycle.statuses import difference_from_wanted
from tests.support.processes import ROOT

TEMPLATE = Manifest.read(ROOT / "tests/formats/1/repository/old/1").model_copy(update={"format_version": 2})
PICKS = st.integers(0, 5)


def verified(catalog, version, runtime):
    with catalog._repository.local_copy(catalog.name, version):
        return


class Worker:
    """Its loads end only when a rule says so."""

    def __init__(self, repository):
        self.repository, self.scan, self.roles, self.now = repository, ModelScan(), Roles(), 0
        self.loaded, self.loading, self.refused = set(), set(), set()

    def step(self):
        self.now += GRACE_SECONDS + 1
        self.scan = scan_model(self.repository, "m", self.scan, (self.loaded | self.loading).__contains__, self.now)
        versions = {VersionId(n, each.checksum): each.held for n, each in self.scan.versions.items() if not each.error}
        before, rollout = self.roles.served, self.scan.rollout or Rollout()
        self.roles, to_load = next_step(rollout, versions, self.loaded, self.refused, before)
        self.loaded, self.loading = self.loaded & set(self.roles), self.loading | to_load
        if (served := self.roles.served) != before:
            assert served, "a server that has a version never goes without"
            assert served.number in rollout.preference({each.number: held for each, held in versions.items()})
            pinned = [each for each in versions if each.number == rollout.pinned and each not in self.refused]
            assert pinned in ([], [served]), "no other version goes live under a pin"
        assert not self.roles.canary or self.roles.canary.number == rollout.canary.version

    def end_load(self, version):
        self.loading.remove(version)
        with suppress(ClickscoreError, OSError), self.repository.local_copy("m", version.number) as folder:
            if Manifest.read(folder).checksum == version.checksum:
                return self.loaded.add(version)
        return self.refused.add(version)

    def settle(self):
        self.refused.clear()
        self.step()
        self.step()
        while self.loading:
            self.end_load(min(self.loading))
            self.step()


class Rollouts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.contents = Path(mkdtemp()), count()
        self.repository, self.numbers = Repository(self.folder / "models"), []
        self.publish(False)
        self.workers = [Worker(self.repository), Worker(self.repository)]

    def teardown(self):
        shutil.rmtree(self.folder)

    def pick(self, at):
        return self.numbers[-1 - at % len(self.numbers)]

    def is_damaged(self, version):
        """Its manifest is whole, so a server that has it loaded has no cause to look at its files again."""
        return version.number in self.repository.versions("m") and Catalog(self.repository, "m").load_failure(
            version.number
        )

    def command(self, name, *arguments):
        with suppress(ClickscoreError):
            return getattr(RolloutCommands(self.repository, "m"), name)(*arguments)

    @rule(held=st.booleans())
    def publish(self, held):
        (bundle := self.folder / "bundle").mkdir(exist_ok=True)
        (bundle / "weights").write_text(str(next(self.contents)))
        changes = {"files": {"weights": FileEntry.of(bundle / "weights")}, "held": ["a gate"] * held}
        TEMPLATE.model_copy(update=changes).write(bundle)
        number = self.repository.publish("m", bundle)
        assert number > max(self.numbers, default=0)
        self.numbers.append(number)

    @rule(name=st.sampled_from(["promote", "pin", "canary", "shadow"]), at=PICKS, ends=st.booleans())
    def steer(self, name, at, ends):
        more = {"canary": [0 if ends else 10], "shadow": [ends]}.get(name, [])
        self.command(name, None if name == "pin" and ends else self.pick(at), *more)

    @rule(prunes=st.integers(0, 2))
    def rollback(self, prunes):
        """It moves a server that has settled, or says that it may not have, even if it is pruned before a poll."""
        (worker := self.workers[0]).settle()
        before, said = worker.roles.served, self.command("rollback")
        for _ in range(prunes):
            self.prune(0)
        worker.settle()
        if said:
            assert worker.roles.served.number == Catalog(self.repository, "m").served
            assert worker.roles.served != before or "roll back again" in said

    @rule(keep=st.integers(0, 2))
    def prune(self, keep):
        with suppress(ClickscoreError):
            before = Catalog(self.repository, "m").served
            if self.command("prune", keep) and before:
                catalog = Catalog(self.repository, "m")
                most = keep + 6 + len(catalog.damaged_preferred_versions())
                state = catalog.rollout.promoted | catalog.rollout.withdrawn | catalog.rollout.on_trial
                assert catalog.served == before and len(catalog.versions) <= most
                assert len(state) <= most + REMEMBERED_DELETED_VERSIONS
                assert len(list((self.folder / "models/m/.claims").iterdir())) <= most + 2

    @rule(at=PICKS, file=st.sampled_from(["weights", "manifest.json", None]))
    def damage(self, at, file):
        with suppress(FileNotFoundError):
            folder = self.folder / "models/m" / str(self.pick(at))
            (folder / file).write_text("junk") if file else shutil.rmtree(folder)

    @rule(worker=st.integers(0, 1))
    def cut_and_repair_the_state(self, worker):
        if (path := self.folder / "models/m/state.json").exists() and self.repository.versions("m"):
            state = json.loads(path.read_text())
            path.write_text("{")
            self.workers[worker].step()
            assert "models repair" in self.workers[worker].scan.problem and self.command("repair", None)
            assert self.repository.rollout("m") == Rollout(**state)

    @rule()
    def rebuild(self):
        shutil.rmtree(self.folder / "models/m")
        self.numbers.clear()
        self.publish(False)

    @rule(worker=st.integers(0, 1), ends_a_load=st.booleans())
    def work(self, worker, ends_a_load):
        if ends_a_load and self.workers[worker].loading:
            self.workers[worker].end_load(max(self.workers[worker].loading))
        self.workers[worker].step()

    @rule(worker=st.integers(0, 1))
    def restart(self, worker):
        self.workers[worker] = Worker(self.repository)

    @invariant()
    def a_new_server_serves_what_the_commands_say(self):
        (fresh := Worker(self.repository)).settle()
        assert (fresh.roles.served and fresh.roles.served.number) == Catalog(self.repository, "m").served

    @rule()
    def servers_converge_or_say_how_they_differ(self):
        (fresh := Worker(self.repository)).settle()
        for worker in self.workers:
            worker.settle()
            difference = difference_from_wanted(worker.scan, worker.roles, dict.fromkeys(worker.refused, "refused"))
            damaged = [each for each in worker.roles if each and self.is_damaged(each)]
            assert worker.roles == fresh.roles or difference or damaged


def test_servers_and_commands_agree_whatever_happens(monkeypatch):
    monkeypatch.setattr(Catalog, "_open", verified)
    monkeypatch.setattr("os.fsync", lambda _: None)
    run_state_machine_as_test(Rollouts, settings=settings(max_examples=60, stateful_step_count=30))
