from kvroute_router.workers.worker import Target, Worker

__all__ = ["Target", "Worker"]
