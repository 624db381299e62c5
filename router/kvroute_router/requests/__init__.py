"""What front ends share. Nothing here opens a socket."""
