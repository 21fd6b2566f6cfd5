"""Two real replicas on a real S3 server, through releases, crashes and outages, under load."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.conftest import ADMIN_KEY
from tests.shipping.s3 import BUCKET, S3Server
from tests.shipping.support import ENDLESS, PROMPT, TOKENLINE, started
from tests.support.adapters import read_adapter, tar_of
from tests.support.models import load_reference, load_tokenizer
from tests.support.server import free_port
from tokenline import Client, TokenlineError, TransportError

pytestmark = [pytest.mark.replicas, pytest.mark.timeout(1800)]
NUM_ROUNDS, NUM_TOKENS = 50, 6  # a round is a push, a split, and a rollback or a promotion
CRASH_ROUNDS, FREEZE_ROUND, STORE_CRASH_ROUND = (4, 22, 44), 14, 34
ROUNDS_FOR_A_RESTART = 5


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Replica:
    def __init__(self, model, s3, stack):
        self._port, self._model, self._s3, self._stack = free_port(), model, s3, stack
        self.client = stack.enter_context(Client(f"127.0.0.1:{self._port}", api_key=ADMIN_KEY))
        self.life = 0  # odd while it serves

    def start(self):
        flags = f"--port={self._port} --dtype=float32 --kv-cache-bytes=32MiB --max-num-seqs=8"
        store = f"--adapter-store=s3://{BUCKET}/prod"
        command = [*TOKENLINE, "serve", self._model, store, *flags.split()]
        env = self._s3.environment | {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}
        self.server = self._stack.enter_context(started(*command, port=self._port, env=env))
        self.server.wait_until_ready()
        self.life += 1

    def kill(self):
        root = psutil.Process(self.server.process.pid)
        processes = [*root.children(recursive=True), root]
        self.life += 1
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=10)

    def traffic(self):
        """From the listing, which shows what the replica has learned by itself."""
        return {entry.name: entry.traffic for entry in self.client.list_adapters()}.get("bot")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with contextlib.closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        server.start()
        yield server


@pytest.fixture(scope="module")
def replicas(s3, voiced):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        pair = [Replica(voiced.model, s3, stack) for _ in range(2)]
        list(pool.map(Replica.start, pair))
        yield pair


@pytest.fixture(scope="module")
def solo(voiced, tmp_path_factory):
    """By digest: a folder, and peft's greedy reply with it."""
    prompt, found = load_tokenizer()(PROMPT, return_tensors="pt"), {}
    reference = load_reference(voiced.model, voiced.adapter)
    torch.manual_seed(0)
    for _ in range(NUM_ROUNDS + 1):
        with torch.no_grad():
            for name, parameter in reference.named_parameters():
                if "lora_" in name:
                    parameter.normal_(std=0.1)
            ids = reference.generate(**prompt, max_new_tokens=NUM_TOKENS, do_sample=False)
        reference.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        found[read_adapter(folder).digest] = folder, tuple(ids[0, -NUM_TOKENS:].tolist())
    assert len({ids for _, ids in found.values()}) == len(found)
    return found


def ask(replica, solo, adapter, **fields):
    reply = replica.client.generate(**ENDLESS, max_tokens=NUM_TOKENS, adapter=adapter, **fields)
    assert tuple(reply.choices[0].token_ids) == solo[reply.adapter_digest][1]
    return reply.adapter_version, reply.adapter_digest


def test_a_source_may_be_a_prefix_or_a_tar_in_the_bucket(s3, replicas, solo):
    (first, (folder, _)), (second, (other, _)), *_ = solo.items()
    for path in folder.iterdir():
        s3.bucket.put(f"runs/7/{path.name}", path)
    s3.bucket.put("runs/8.tar", tar_of(other))
    for source, digest in [("runs/7/", first), ("runs/8.tar", second)]:
        entry = replicas[0].client.add_adapter("fetched", f"s3://{BUCKET}/{source}")
        assert ask(replicas[1], solo, f"fetched@{entry.version}")[1] == digest


def test_pushes_that_race_on_two_replicas_are_all_kept(replicas, solo):
    def push(index):
        return replicas[index % 2].client.push_adapter("raced", [*solo.values()][index][0])

    with ThreadPoolExecutor(16) as pool:
        pushed = {entry.version: entry.digest for entry in pool.map(push, range(16))}
    assert sorted(pushed) == [*range(1, 17)]
    for replica in replicas:
        assert {
            v.version: v.digest for v in replica.client.adapter_versions("raced").data
        } == pushed


class Drill:
    """Keeps what was acknowledged and what was served, for the end."""

    def __init__(self, s3, replicas, solo, pool):
        self.s3, self.replicas, self.solo, self.pool = s3, replicas, solo, pool
        self.chance = random.Random(17)
        self.acknowledged, self.served, self.counts = {}, set(), Counter()
        self.is_over = threading.Event()
        self.outages = 0  # odd while the store is down
        self.slowest_agreement = 0.0
        self.restarting = None

    def serving(self):
        return [replica for replica in self.replicas if replica.life % 2]

    def load(self, number):
        replica, chance = self.replicas[number % 2], random.Random(number)
        while not self.is_over.wait(0.05):
            life, outages, adapter = replica.life, self.outages, "bot"
            if number >= 4:
                adapter = f"bot@{chance.choice(list(self.acknowledged))}"
            if life % 2 == 0:
                continue
            try:
                self.served.add(ask(replica, self.solo, adapter, user=str(chance.random())))
                self.counts["replies"] += 1
                self.counts["replies in an outage", number] += outages % 2
            except TransportError:
                assert replica.life != life
            except TokenlineError as error:
                # Only a pinned version that is not in memory may be out of reach.
                assert adapter != "bot" and (outages % 2 or self.outages != outages), error
                assert error.status in (404, 503)

    def change(self, send, mishap=None):
        """Until it is acknowledged. A mishap strikes at a random moment of the first try."""
        replica = self.chance.choice(self.serving())
        striking = mishap and self.pool.submit(mishap, replica, self.chance.uniform(0, 0.1))
        try:
            result = send(replica.client)
        except TokenlineError as error:
            assert striking and (isinstance(error, TransportError) or error.status == 503), error
            self.counts["changes cut short"] += 1
            striking.result()
            result = send(self.chance.choice(self.serving()).client)
        if striking:
            striking.result()
        self.counts["changes"] += 1
        return result

    def crash_replica(self, replica, delay):
        time.sleep(delay)
        replica.kill()
        self.restarting = self.pool.submit(replica.start)  # while the changes go on

    def freeze_store(self, _, delay):
        with self._outage(delay, signal.SIGSTOP):
            self.s3.process.send_signal(signal.SIGCONT)

    def crash_store(self, _, delay):
        with self._outage(delay, signal.SIGKILL):
            self.s3.start()

    @contextlib.contextmanager
    def _outage(self, delay, sent):
        def gauges():
            return {
                replica.server.metric("tokenline_adapter_store_up") for replica in self.replicas
            }

        def progress():
            return [self.counts["replies in an outage", number] for number in range(4)]

        time.sleep(delay)
        self.outages += 1
        self.s3.process.send_signal(sent)
        eventually(lambda: gauges() == {0})
        before = progress()
        eventually(
            lambda: all(now > then + 20 for now, then in zip(progress(), before, strict=True))
        )
        yield
        eventually(lambda: gauges() == {1})
        self.outages += 1

    def play(self, number, folder, mishap):
        stable = self.serving()[0].client.adapter_versions("bot")
        [old] = [version.version for version in stable.data if version.traffic]
        activate = self.chance.random() < 0.5
        entry = self.change(lambda c: c.push_adapter("bot", folder, activate=activate), mishap)
        self.acknowledged[entry.version] = entry.digest
        share = self.chance.randint(1, 99)
        split = {old: 100 - share, entry.version: share}
        self.change(lambda client: client.set_adapter_traffic("bot", split))
        self.agree_on(split)
        if number % 5:
            back = self.change(lambda client: client.rollback_adapter("bot"))
            assert [version.version for version in back.data if version.traffic] == [old]
        else:
            self.change(lambda client: client.set_adapter_traffic("bot", {entry.version: 100}))

    def agree_on(self, traffic):
        began = time.monotonic()
        eventually(lambda: all(replica.traffic() == traffic for replica in self.serving()), 5)
        self.slowest_agreement = max(self.slowest_agreement, time.monotonic() - began)


def test_no_release_is_lost_and_every_reply_is_of_the_weights_that_it_names(s3, replicas, solo):
    first, *folders = (folder for folder, _ in solo.values())
    with ThreadPoolExecutor(9) as pool:
        drill = Drill(s3, replicas, solo, pool)
        drill.acknowledged[1] = replicas[0].client.push_adapter("bot", first).digest
        mishaps = dict.fromkeys(CRASH_ROUNDS, drill.crash_replica)
        mishaps |= {FREEZE_ROUND: drill.freeze_store, STORE_CRASH_ROUND: drill.crash_store}
        clients = [pool.submit(drill.load, number) for number in range(6)]
        try:
            for number, folder in enumerate(folders):
                if number - ROUNDS_FOR_A_RESTART in CRASH_ROUNDS:
                    drill.restarting.result()
                drill.play(number, folder, mishaps.get(number))
                print(f"round {number} ended at {time.strftime('%X')}")
                assert not any(client.done() for client in clients)
        finally:
            drill.is_over.set()
            for client in clients:
                client.result()

    assert drill.acknowledged == dict(enumerate(solo, 1))
    assert drill.served <= drill.acknowledged.items() and len(drill.served) > NUM_ROUNDS / 2
    for replica in replicas:  # one has just started, and knows only what the store holds
        for version, digest in drill.acknowledged.items():
            assert ask(replica, solo, f"bot@{version}") == (version, digest)
    print(dict(drill.counts), f"slowest agreement: {drill.slowest_agreement:.2f} s")
