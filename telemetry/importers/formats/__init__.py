"""One file for each kind of log. A file is read by the first format here that claims one of its first lines."""

from telemetry.importers.formats import events, fpga_rotation, fpga_server, nginx_access, nginx_errors, systemd

LOG_FORMATS = (
    fpga_server.FORMAT,
    fpga_rotation.FORMAT,
    systemd.FORMAT,
    nginx_errors.FORMAT,
    nginx_access.FORMAT,
    events.FORMAT,
)
