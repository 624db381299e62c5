"""One model's pool: its routing core, and the tasks that keep it informed."""
