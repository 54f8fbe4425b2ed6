"""The code that runs inside Locust's processes. Importing it patches the whole process for gevent."""

import locust  # noqa: F401  (first, so that it patches ssl before anything imports it)
