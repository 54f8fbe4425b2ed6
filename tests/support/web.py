"""Starting our web servers, and asking them for pages."""

import urllib.error
import urllib.request

from support.processes import wait_for
from support.servers import free_port, listening


def serve(cli, command, **options):
    port = free_port()
    process = cli.start(f"{command} --port {port}", **options)
    wait_for(lambda: listening(port))
    return process, f"http://127.0.0.1:{port}"


def fetch(url, data=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=60) as response:
            assert "Access-Control-Allow-Origin" not in response.headers
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
