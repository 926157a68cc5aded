import asyncio
import time

import pytest

from rl4text.workers.deadlines import Overdue, Timer, queueing


def test_the_alarm_interrupts_a_coroutine_that_blocks_while_its_timer_is_stopped():
    async def block():
        with queueing():
            await asyncio.sleep(0)
            time.sleep(20)
            has_slept.append(True)

    has_slept = []
    with pytest.raises(Overdue):
        asyncio.run(Timer(0.2, alarm=True).wait(block()))
    assert not has_slept
