"""Checks, times and tabulates the cases that operators/ and models/ describe."""
