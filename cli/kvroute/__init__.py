"""The kvroute command, and the commands that run several parts in one process."""
