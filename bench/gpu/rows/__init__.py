"""The rows, in bfloat16. Each module's `rows(setting)` is a part, with a process of its own."""
