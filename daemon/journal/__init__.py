"""Keeping attached jobs' lives on disk: what comes in, how each ended, and a file for each user."""
