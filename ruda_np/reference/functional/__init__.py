"""Losses and optimizers as plain functions on arrays, in a form that another stack can imitate."""
