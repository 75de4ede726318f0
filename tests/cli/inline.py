from edge_sdk.worker.link import Link


def run_inline(_worker, job, *arguments, **options):
    """In place of `ChildWorker.run`, where no process of its own is needed."""
    return job(Link(), *arguments, **options)
