"""The current ClickHouse engine, which PyPI has only as a library, behind its HTTP interface."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from clickhouse import ClickHouse


class Chdb(ClickHouse):
    """With no password, TLS or shards."""

    def _command(self):
        return [sys.executable, __file__, str(self.port)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, b"Ok.\n")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self.answer(200, self.execute(body, **dict(parse_qsl(urlsplit(self.path).query))))
        except RuntimeError as error:
            self.answer(500, str(error).encode())

    def execute(self, body, query=None, wait_end_of_query=None, **settings):
        for name, value in settings.items() - self.server.settings.items():
            self.server.session.query(f"SET {name} = {value}")
        self.server.settings |= settings
        if query:
            Path("rows").write_bytes(body)
            sql = query.replace(" FORMAT ", " FROM INFILE 'rows' FORMAT ")
        else:
            sql = body.decode()
        is_binary = sql.endswith("FORMAT RowBinary")
        return self.server.session.query(sql, "RowBinary" if is_binary else "TSV").bytes()

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    from chdb.session import Session

    with HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        server.session = Session("data")
        server.settings = {}
        server.serve_forever()
