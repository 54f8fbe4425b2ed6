import pytest

from support.servers import nginx
from telemetry.store.access import writing


@pytest.mark.e2e
def test_backends_come_from_nginxs_log_by_request_id(cli, gb10, program):
    with nginx(program("nginx"), cli.folder, gb10.replicas) as port:
        cli(f"run synthetic --target http://127.0.0.1:{port} --users 4 --requests 12 --output-tokens 9 --name load")
    from_header = cli.sql("SELECT request_id, backend FROM requests ORDER BY 1")
    with writing(cli.store) as db:
        db.execute("UPDATE requests SET backend = NULL")
    cli("import access.log --into load")
    assert cli.sql("SELECT request_id, backend FROM requests ORDER BY 1") == from_header
    assert len({row["backend"] for row in from_header}) == 2
