"""What the commands train with: text data, settings, the loop and its metrics. Not public."""
