"""Lets the supervisors of one job pool their evidence and agree, with nothing between them but a folder.

docs/cluster.md describes the protocol.
"""
