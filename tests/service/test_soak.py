import asyncio

from tests.conftest import ADMIN_KEY
from tests.service.soak import Soak


def test_a_short_soak(server, smol_adapters):
    soak = Soak(server, smol_adapters, ADMIN_KEY)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(soak.run(clients=18, keep_going=lambda turn: turn < 2))
    soak.assert_nothing_is_held()
    soak.assert_greedy_replies_match_solo_runs()
