"""HTTP for a few small calls, where a redirect must be an error."""

import urllib.request
from typing import Any


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """urllib would drop a POST's body, and pass its token on to the other host."""
