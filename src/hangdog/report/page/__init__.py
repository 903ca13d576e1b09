"""Holds the template of report.html, and lays out its pictures. The template does all the escaping."""
