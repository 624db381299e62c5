from kvroute_router.workers.loads import Floats

__all__ = ["Floats"]
