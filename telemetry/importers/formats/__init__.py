"""One file for each kind of log. A line is read by the first format here that takes it."""

from telemetry.importers.formats import (
    aiperf,
    caddy,
    fpga_rotation,
    fpga_server,
    haproxy,
    litellm,
    llama_cpp,
    nginx_access,
    nginx_errors,
    nvidia_smi,
    ollama,
    sglang,
    systemd,
    traefik,
    vllm,
)

LOG_FORMATS = (
    fpga_server.FORMAT,
    fpga_rotation.FORMAT,
    caddy.ACCESS_FORMAT,
    caddy.ERROR_FORMAT,
    traefik.FORMAT,  # before nginx, whose combined format it begins with
    haproxy.FORMAT,
    litellm.FORMAT,
    aiperf.FORMAT,
    nginx_access.FORMAT,
    nginx_errors.FORMAT,
    nvidia_smi.FORMAT,
    systemd.FORMAT,
    ollama.REQUESTS_FORMAT,
    ollama.MESSAGES_FORMAT,
    vllm.FORMAT,
    sglang.FORMAT,
    llama_cpp.FORMAT,
)
