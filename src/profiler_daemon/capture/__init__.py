"""A capture's request, plan and result, for one host and for a fleet.

The daemon imports `request`, so this file imports nothing.
"""
