"""Find the modules in which another stack's model departs from ours. See docs/comparing-models.md.

A recorder makes a `Trace` of the port. Our model then runs with the port's tensor put in the place
of its own at each recorded point (`replay`), so the code between two points is judged alone.
"""
