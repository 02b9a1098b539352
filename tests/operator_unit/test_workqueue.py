import asyncio

from rlhf_operator.names import JobRef
from rlhf_operator.runtime.workqueue import WorkQueue

A, B = JobRef("team", "a"), JobRef("team", "b")


def passes(script, first, expected):
    """Runs `script(queue, job, its passes so far)` under three workers, until some time after the expected passes."""

    async def main():
        queue, log, enough = WorkQueue(first_retry_seconds=0.01), [], asyncio.Event()

        async def handle(job):
            log.append(job)
            if len(log) == expected:
                enough.set()
            return await script(queue, job, log.count(job))

        for job in first:
            queue.add(job)
        workers = [asyncio.create_task(queue.work(handle)) for _ in range(3)]
        await asyncio.wait_for(enough.wait(), 120)
        await asyncio.sleep(0.1)
        assert not any(worker.done() for worker in workers)
        return log

    return asyncio.run(main())


def test_events_during_a_pass_become_one_later_pass():
    order = []

    async def script(queue, job, number):
        order.append("start")
        if number == 1:
            queue.add(job)
            queue.add(job)
        await asyncio.sleep(0.01)
        order.append("end")

    assert passes(script, [A, A, A], expected=2) == [A, A]
    assert order == ["start", "end", "start", "end"]


def test_a_pass_can_ask_for_another():
    async def script(queue, job, number):
        return 0.01 if number == 1 else None

    assert passes(script, [A], expected=2) == [A, A]


def test_a_failing_job_is_retried_and_holds_up_no_other():
    async def script(queue, job, number):
        if job == A and number < 3:
            raise RuntimeError("bad object")

    assert passes(script, [A, B], expected=4) == [A, B, A, A]
