"""What differs between engines, one file each."""
