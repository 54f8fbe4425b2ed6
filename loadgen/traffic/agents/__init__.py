"""Coding agents' own files, read as sessions to replay.

They hold private code, so each reader decodes only counts, times and ids, and no message quotes a line.
"""
