import asyncio
import sys
import threading

from tokenline.engine.offload import offload

LARGE, MEDIUM, SMALL = 4 << 20, 100_000, 100


async def test_large_work_holds_up_no_smaller_work_and_cancelled_work_never_runs():
    release, ran, usual = threading.Event(), [], sys.getswitchinterval()
    first = asyncio.create_task(offload(LARGE, release.wait))
    queued = [asyncio.create_task(offload(LARGE, lambda: ran.append("large"))) for _ in range(50)]
    try:
        async with asyncio.timeout(20):
            await asyncio.sleep(0)
            await offload(MEDIUM, lambda: ran.append("medium"))
            await offload(SMALL, lambda: ran.append("small"))
        for task in queued:
            task.cancel()
        await asyncio.wait(queued)
    finally:
        release.set()
    await first
    await offload(LARGE, lambda: None)
    assert ran == ["medium", "small"]
    assert sys.getswitchinterval() == usual
