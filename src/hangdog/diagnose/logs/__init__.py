"""Prepares evidence from logs, so that the rules can read it as they read a live job."""
