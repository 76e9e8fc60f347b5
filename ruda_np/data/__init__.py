"""Data: readers, chat templates, the token cache and batches."""
