"""What the tests on Kubernetes share. None of it depends on which cluster they run on."""
