"""A real S3 server on loopback: SeaweedFS, with made-up credentials."""

import contextlib
import json
import time

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.shipping.support import require, started
from tests.support.server import free_port

BUCKET = "adapters"
KEY_ID, SECRET = "test-id", "test-secret"


class S3Server:
    """It can be killed and started again on the same ports and files."""

    def __init__(self, folder):
        require("weed")
        self._stack = contextlib.ExitStack()
        self._port = free_port()
        # With these, obstore has no reason to look for credentials or an endpoint elsewhere.
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.bucket = S3Store(
            BUCKET,
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self._command = [
            *f"weed server -ip=127.0.0.1 -dir={folder} -master.telemetry=false".split(),
            *f"-s3 -s3.config={folder}/s3.json -s3.port={self._port}".split(),
            *f"-s3.port.grpc={free_port()} -s3.port.iceberg=0".split(),
            *f"-filer.localSocket={folder}/filer.sock -s3.localSocket={folder}/s3.sock".split(),
            "-master.volumeSizeLimitMB=256",
            "-volume.max=32",
            "-volume.preStopSeconds=0",
            *ports,
        ]

    def start(self):
        server = self._stack.enter_context(started(*self._command, port=self._port))
        self.process = server.process
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BaseError, OSError):
                self.bucket.put("probe", b"x" * 100_000)  # the first write makes the bucket
                self.bucket.get("probe").bytes()
                return
            time.sleep(0.5)
        raise AssertionError(f"SeaweedFS did not start:\n{server.log[-4000:]}")

    def close(self):
        self.process.kill()
        self._stack.close()
