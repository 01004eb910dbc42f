"""What belongs to a rank's process as a whole: its settings, its start and its exit."""
