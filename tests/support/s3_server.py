"""SeaweedFS as an S3 server on loopback, which requires an access key."""

import json
import secrets
import subprocess
from contextlib import contextmanager, suppress

from pyarrow import fs

from tests.support.processes import find_free_ports, kill_process_tree, require_program, wait_until


class S3Server:
    def __init__(self, directory):
        self.directory, self.secret = directory, secrets.token_hex(20)
        keys = [{"accessKey": "tester", "secretKey": self.secret}]
        identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (directory / "keys.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{p}.port{e}" for p in ("master", "volume", "filer", "s3") for e in ("", ".grpc")]
        self.ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        options = self.ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": "."}
        options |= {"s3": "true", "s3.config": "keys.json", "s3.port.iceberg": 0}
        options |= {"master.telemetry": "false", "master.peers": "none"}
        options |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.minFreeSpace": "0"}
        options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                [require_program("weed"), "server", *(f"-{k}={v}" for k, v in options.items())],
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        wait_until(self._accepts_writes, self.process)

    def _accepts_writes(self):
        with suppress(OSError):
            self.filesystem.create_dir("bucket")
            with self.filesystem.open_output_stream("bucket/ready") as stream:
                return stream.write(b"yes")

    def kill(self):
        kill_process_tree(self.process)

    def download(self, name, directory):
        directory.mkdir()
        fs.copy_files(f"bucket/{name}", str(directory), source_filesystem=self.filesystem)
        return directory

    @contextmanager
    def serve(self, monkeypatch):
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        self.filesystem = fs.S3FileSystem(
            access_key="tester",
            secret_key=self.secret,
            region="us-east-1",
            endpoint_override=self.variables["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )
        require_program("weed")
        try:
            self.start()
            yield self
        finally:
            self.kill()
