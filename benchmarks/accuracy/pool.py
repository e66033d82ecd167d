"""Do jobs in long-lived processes. They share a GPU, which one small network would leave mostly idle."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult
from traceback import print_exception

from benchmarks.accuracy.jobs import Job

_POLL_SECONDS = 0.2


def work_through(
    ready: Callable[[], Iterable[tuple[Job, Callable[[], None]]]],
    prepare: Callable[[], None],
    processes: int,
    seconds: float,
) -> Iterator[Job]:
    """Gives each job as it ends. One that fails stops no other, and at the deadline all are stopped.

    `ready` lists the jobs that can start, each with the call that does it. It is asked again and again.
    """
    start, tried = time.monotonic(), set()
    running: list[tuple[Job, AsyncResult, float]] = []
    with multiprocessing.get_context("spawn").Pool(processes, prepare) as pool:
        while (now := time.monotonic() - start) < seconds:
            for job, result, began in [each for each in running if each[1].ready()]:
                running.remove((job, result, began))
                print(f"{now:5.0f} s  {job.name}: {now - began:.0f} s", flush=True)
                _print_any_error(result)
                yield job
            for job, call in ready():
                if len(running) < processes and job.name not in tried:
                    tried.add(job.name)
                    running.append((job, pool.apply_async(call), now))
            if not running:
                return
            time.sleep(_POLL_SECONDS)


def _print_any_error(result: AsyncResult) -> None:
    try:
        result.get()
    except Exception as error:
        print_exception(error)
