"""The shell around the plans: the API server, watches, the leader's lease and the work queue."""
