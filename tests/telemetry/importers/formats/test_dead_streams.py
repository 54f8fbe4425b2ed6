import pytest

ACCESS = (
    '127.0.0.1 - - [26/Dec/2026:10:48:04 +0000] "POST /v1/chat/completions HTTP/1.1" 200 91 "-" "app" '
    'msec=1798282084.016 rt=0.002 ua="127.0.0.1:45443"\n'
)


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ("upstream prematurely closed connection while reading upstream", "truncated"),
        ("upstream prematurely closed connection while sending to client", "truncated"),
        ("recv() failed (104: Connection reset by peer) while sending to client", "truncated"),
        ("client timed out (110: Connection timed out) while sending to client", "ok"),
    ],
)
def test_the_error_log_says_which_200_died(cli, message, outcome):
    (cli.folder / "access.log").write_text(ACCESS)
    (cli.folder / "error.log").write_text(
        f'2026/12/26 10:48:04 [error] 1#1: *4 {message}, client: 127.0.0.1, upstream: "http://127.0.0.1:45443/v1"\n'
    )
    cli("import access.log error.log")
    assert cli.report()["outcomes"] == {outcome: 1}
