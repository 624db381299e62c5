"""Scripts that run in Dynamo's virtual environment, and so import nothing of ours."""
