"""Helpers for the tests that fork."""

import multiprocessing


def run_in_forks(work, count=4):
    """Return what `work(worker_index)` returns or raises in each of `count` forked workers."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run_worker(worker_index):
        try:
            results.put((worker_index, work(worker_index)))
        except Exception as error:
            results.put((worker_index, error))

    workers = [context.Process(target=run_worker, args=[n], daemon=True) for n in range(count)]
    for worker in workers:
        worker.start()
    results_by_worker = dict(results.get(timeout=60) for _ in workers)
    for worker in workers:
        worker.join(30)
        assert worker.exitcode == 0
    return [results_by_worker[worker_index] for worker_index in range(count)]
