"""Plans the Hopper kernel: its candidate schedules, their cost, and their launches."""
