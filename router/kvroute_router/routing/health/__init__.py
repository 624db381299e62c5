"""What is only reported."""
