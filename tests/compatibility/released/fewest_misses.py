from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.policies import Policy, Terms


class FewestMisses(Policy):
    def terms(self, candidates: Candidates) -> Terms:
        return {"uncached": candidates.uncached_tokens, "busy": 500 * candidates.active_requests}
