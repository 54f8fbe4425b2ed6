"""Locust's processes. Importing any module here patches the process for gevent."""
