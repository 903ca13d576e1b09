"""Writes the supervisor's messages, status file and log, without ever holding it up."""
